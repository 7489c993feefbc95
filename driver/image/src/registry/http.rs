//! One HTTP request, tried again for as long as its failure may pass.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use tracing::warn;
use ureq::http::{Request, Response, StatusCode, request};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, TcpConnector};
use ureq::{Agent, AsSendBody, Body};
use url::{Position, Url};

use super::proxy::proxy_for;
use super::transport::TlsConnector;
use crate::error::Error;
use crate::tls::Certificates;

pub const ATTEMPTS: u32 = 5;
pub const TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The longest `Retry-After` that is waited out, and the shortest that the user is told of.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const NOTICEABLE_PAUSE: Duration = Duration::from_secs(5);
const CANCEL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Http {
    agent: Agent,
    pub cancelled: AtomicBool,
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The host, with the port if that is not the usual one.
pub fn host(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

pub fn unreachable(url: &Url, why: impl Display) -> Error {
    let why = why.to_string();
    let folder = format!("~/.config/berth/certs.d/{}", host(url));
    let remedy = if why.contains("CertificateRequired") || why.contains("BadCertificate") {
        format!("put a client certificate in {folder}, as client.cert and client.key")
    } else if why.contains("certificate") {
        format!("put its authority in {folder}/ca.crt")
    } else {
        "check the name, the network and any proxy".into()
    };
    Error::Unreachable(host(url).into(), format!("{why}; {remedy}"))
}

/// For an answer that is of no use.
pub fn unexpected(url: &Url, status: StatusCode) -> Error {
    let remedy = match status {
        StatusCode::TOO_MANY_REQUESTS => "it limits pulls, so log in, set registry_mirrors, or try later",
        _ if status.is_server_error() => "the fault is the server's, so try later",
        _ => "check that it is a registry",
    };
    Error::Unreachable(host(url).into(), format!("it answered {status}; {remedy}"))
}

/// It is a number of seconds or a date.
fn asked_pause(response: &Response<Body>) -> Option<Duration> {
    let text = header(response, "retry-after")?.trim();
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default()),
    }
}

fn may_pass(error: &ureq::Error, attempt: u32) -> bool {
    match error {
        ureq::Error::Io(error) => {
            matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE))
                || error.kind() == std::io::ErrorKind::UnexpectedEof
        }
        ureq::Error::Timeout(_) => attempt == 1,
        _ => false,
    }
}

impl Http {
    /// A registry has `answer_timeout` to answer, and to go on with that.
    pub fn new(certificates: &Certificates, answer_timeout: Duration) -> Result<Self, Error> {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(TIMEOUT))
            .timeout_connect(Some(TIMEOUT))
            .timeout_recv_response(Some(answer_timeout))
            .timeout_per_read(Some(answer_timeout))
            .timeout_per_write(Some(answer_timeout))
            // Whoever follows one has to choose its proxy, and whether it gets the token.
            .max_redirects(0)
            .build();
        let tls = TlsConnector(certificates.client_config()?);
        let connector = ().chain(ConnectProxyConnector::default()).chain(TcpConnector::default()).chain(tls);
        Ok(Self { agent: Agent::with_parts(config, connector, DefaultResolver::default()), cancelled: false.into() })
    }

    pub fn send_once(
        &self,
        url: &Url,
        head: request::Builder,
        body: impl AsSendBody,
    ) -> Result<Result<Response<Body>, ureq::Error>, Error> {
        let request = head.uri(url.as_str()).body(body).map_err(|error| unreachable(url, error))?;
        Ok(self.agent.run(self.agent.configure_request(request).proxy(proxy_for(url)?).build()))
    }

    /// Returns any answer that is final, of success or not.
    pub fn send<B: AsSendBody>(
        &self,
        url: &Url,
        make: impl Fn() -> std::io::Result<(request::Builder, B)>,
    ) -> Result<Response<Body>, Error> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let (head, body) = make().map_err(Error::Layer)?;
            let (failure, asked) = match self.send_once(url, head, body)? {
                Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500..) => {
                    (unexpected(url, response.status()), asked_pause(&response))
                }
                Ok(response) => return Ok(response),
                Err(error) if may_pass(&error, attempt) => (unreachable(url, error), None),
                Err(error) => return Err(unreachable(url, error)),
            };
            let pause = asked.unwrap_or(FIRST_PAUSE * (1 << (attempt - 1)));
            if attempt == ATTEMPTS || pause > LONGEST_PAUSE {
                return Err(failure);
            }
            if pause >= NOTICEABLE_PAUSE {
                warn!("waiting {} s, as {} asks", pause.as_secs(), host(url));
            }
            self.sleep(pause)?;
        }
    }

    pub fn get(&self, url: &Url, headers: &[(&str, String)]) -> Result<Response<Body>, Error> {
        self.send(url, || {
            Ok((headers.iter().fold(Request::builder(), |head, (name, value)| head.header(*name, value)), ()))
        })
    }

    pub fn check_wanted(&self) -> Result<(), Error> {
        if self.cancelled.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    fn sleep(&self, pause: Duration) -> Result<(), Error> {
        let began = Instant::now();
        while let Some(left) = pause.checked_sub(began.elapsed()) {
            self.check_wanted()?;
            std::thread::sleep(left.min(CANCEL_INTERVAL));
        }
        Ok(())
    }
}
