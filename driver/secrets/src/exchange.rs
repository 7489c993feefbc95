//! One connection to a secret's host: which requests may pass, and what is put into them.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use berth_model::Secret;
use hyper::header::{
    ACCEPT_ENCODING, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, AUTHORIZATION, HOST, HeaderName,
    HeaderValue, ORIGIN, REFERER, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method};
use tokio::sync::{mpsc, watch};

use crate::job::{Outcome, Report, Target};
use crate::lookout::Lookout;
use crate::replace::{Pair, Replacer};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// No key belongs in these, and servers route by them or send them back.
const LEFT_ALONE: [HeaderName; 5] =
    [HOST, ORIGIN, REFERER, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD];

/// The connection is over once every holder has dropped it.
#[derive(Debug)]
pub struct Exchange {
    pub(crate) target: Target,
    secrets: watch::Receiver<Arc<[Secret]>>,
    reports: mpsc::UnboundedSender<Report>,
}

/// What follows from a request's head.
pub(crate) struct Rewritten {
    /// For its response.
    pub masks: Replacer,
    /// For its body.
    pub lookout: Lookout,
}

impl Exchange {
    pub fn new(
        target: Target,
        secrets: watch::Receiver<Arc<[Secret]>>,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Report>) {
        let (reports, receiver) = mpsc::unbounded_channel();
        (Arc::new(Self { target, secrets, reports }), receiver)
    }

    fn is_for_here(&self, secret: &Secret) -> bool {
        secret.is_for(&self.target.name, self.target.port)
    }

    pub(crate) fn report(&self, secret: String, outcome: Outcome) {
        // It fails only if the keeper is gone.
        let _ = self.reports.send(Report { secret, outcome });
    }

    /// Reports that a request has gone nowhere.
    pub(crate) fn report_refusal(&self, why: &str) {
        for secret in self.secrets.borrow().iter().filter(|secret| self.is_for_here(secret)) {
            self.report(secret.name.clone(), Outcome::Withheld(why.into()));
        }
    }

    /// Whether every name that the request has for its server is this connection's. One server may have many sites.
    pub(crate) fn is_addressed_here(&self, request: &Parts) -> bool {
        let in_target = request.uri.authority().map(|authority| authority.as_str().as_bytes());
        let names: Vec<_> = request.headers.get_all(HOST).iter().map(HeaderValue::as_bytes).chain(in_target).collect();
        let port = format!(":{}", self.target.port);
        let agrees = |written: &&[u8]| {
            let name = written.strip_suffix(port.as_bytes()).unwrap_or(written);
            name.strip_suffix(b".").unwrap_or(name).eq_ignore_ascii_case(self.target.name.as_bytes())
        };
        request.method != Method::CONNECT && !names.is_empty() && names.iter().all(agrees)
    }

    /// Reports the placeholders that go out in these.
    pub(crate) fn report_strays(&self, headers: &HeaderMap, lookout: &mut Lookout) {
        let texts = headers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]);
        for name in texts.flat_map(|text| lookout.see(text)) {
            let why = "its placeholder was sent to a host that it is not for, or where a header does not take it";
            self.report(name, Outcome::Withheld(why.into()));
        }
    }

    /// Puts in the values that are for this host, and reports each placeholder.
    pub(crate) fn rewrite(&self, request: &mut Parts) -> Result<Rewritten, Box<dyn Error + Send + Sync>> {
        let all = self.secrets.borrow().clone();
        let own: Vec<_> = all.iter().filter(|secret| self.is_for_here(secret)).cloned().collect();
        let lookout = Lookout::new(&all)?;
        for name in lookout.clone().see(request.uri.to_string().as_bytes()) {
            self.report(name, Outcome::Withheld("its placeholder was sent in a URL; put it in a header".into()));
        }
        let mut substitution = Substitution::new(&own)?;
        substitution.apply(&mut request.headers)?;
        for &position in &substitution.used {
            self.report(own[position].name.clone(), Outcome::Used);
        }
        self.report_strays(&request.headers, &mut lookout.clone());
        // The response to this very request would come after that upgrade, where nothing is masked.
        let is_http2 =
            |protocols: &HeaderValue| protocols.as_bytes().windows(2).any(|name| name.eq_ignore_ascii_case(b"h2"));
        if request.headers.get_all(UPGRADE).iter().any(is_http2) {
            request.headers.remove(UPGRADE);
        }
        // An echo of the value could not be found in a compressed body.
        if !substitution.used.is_empty() {
            request.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        Ok(Rewritten { masks: Replacer::new(substitution.masks)?, lookout })
    }
}

struct Substitution {
    values: Replacer,
    /// Positions among the secrets.
    used: BTreeSet<usize>,
    /// What undoes it.
    masks: Vec<Pair>,
}

impl Substitution {
    fn new(secrets: &[Secret]) -> Result<Self, aho_corasick::BuildError> {
        let pair = |secret: &Secret| Pair { old: secret.placeholder.clone().into(), new: secret.value.expose().into() };
        let values: Vec<_> = secrets.iter().map(pair).collect();
        let masks = values.iter().cloned().map(|Pair { old, new }| Pair { old: new, new: old }).collect();
        Ok(Self { values: Replacer::new(values)?, used: BTreeSet::new(), masks })
    }

    fn apply(&mut self, headers: &mut HeaderMap) -> Result<(), hyper::header::InvalidHeaderValue> {
        for (name, value) in headers.iter_mut().filter(|(name, _)| !LEFT_ALONE.contains(name)) {
            let in_login = if name == AUTHORIZATION { self.in_login(value.as_bytes()) } else { None };
            if let Some(new) = in_login.or_else(|| self.in_text(value.as_bytes())) {
                *value = HeaderValue::from_bytes(&new)?;
                // That keeps it out of HTTP/2's compression, whose sizes could give it away.
                value.set_sensitive(true);
            }
        }
        Ok(())
    }

    /// `None` if there is no placeholder.
    fn in_text(&mut self, text: &[u8]) -> Option<Vec<u8>> {
        self.values.find(text).next()?;
        self.used.extend(self.values.find(text));
        Some(self.values.replace(text))
    }

    /// The same for Basic authentication.
    fn in_login(&mut self, header: &[u8]) -> Option<Vec<u8>> {
        let (scheme, old) = header.split_at_checked("Basic ".len())?;
        let old = scheme.eq_ignore_ascii_case(b"Basic ").then_some(old.trim_ascii())?;
        let new = BASE64.encode(self.in_text(&BASE64.decode(old).ok()?)?).into_bytes();
        self.masks.push(Pair { old: new.clone(), new: old.into() });
        Some([scheme, &new].concat())
    }
}
