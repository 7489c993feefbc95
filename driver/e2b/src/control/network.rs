//! E2B's network rules, in which what is allowed wins, as berth's, in which what is denied does.

use std::net::IpAddr;

use axum::response::Response;
use berth_client::{Changes, Network, Policy, Rule};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::lifetime::{done, running_info};
use crate::error::{Answer, Kind, not_honoured};
use crate::facts::{Egress, Settings};
use crate::front::Front;
use crate::hosted::Hosted;
use crate::preview::masked_host;

const MOST_RULES: usize = 1024;
/// Once the allowed ranges have been cut out of the denied ones.
const MOST_DENIALS: usize = 8192;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rules {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    pub allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    expose_localhost_ports: Option<bool>,
    rules: Option<Value>,
    egress_proxy: Option<Value>,
    dns_servers: Option<Value>,
    https_ports: Option<Value>,
}

/// The SDKs send some options empty when they are not used.
pub fn refuse_if_set(option: &str, value: Option<&Value>) -> Answer<()> {
    match value {
        None => Ok(()),
        Some(Value::Array(items)) if items.is_empty() => Ok(()),
        Some(Value::Object(fields)) if fields.is_empty() => Ok(()),
        Some(_) => Err(not_honoured(option, "leave it out")),
    }
}

impl Rules {
    pub fn checked_mask(&self) -> Answer<Option<String>> {
        self.mask_request_host.iter().try_for_each(|mask| masked_host(mask, 1).map(drop))?;
        Ok(self.mask_request_host.clone())
    }

    pub fn egress(self, internet: Option<bool>) -> Answer<Egress> {
        refuse_if_set("network.rules", self.rules.as_ref())?;
        refuse_if_set("network.egressProxy", self.egress_proxy.as_ref())?;
        refuse_if_set("network.dnsServers", self.dns_servers.as_ref())?;
        refuse_if_set("network.httpsPorts", self.https_ports.as_ref())?;
        if self.expose_localhost_ports == Some(false) {
            return Err(not_honoured("network.exposeLocalhostPorts", "set allowPublicTraffic to false instead"));
        }
        let (allow, deny) = (self.allow_out.unwrap_or_default(), self.deny_out.unwrap_or_default());
        if allow.len() + deny.len() > MOST_RULES {
            return Err(Kind::Invalid.because(format!("a sandbox has at most {MOST_RULES} rules; use wider ones")));
        }
        Ok(Egress { internet: self.internet.or(internet), allow, deny })
    }
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)).as_ref().map(IpNet::trunc)
}

/// E2B's word for all traffic. In berth it would take in the private ranges.
fn is_everything(range: &IpNet) -> bool {
    matches!(range, IpNet::V4(all) if all.prefix_len() == 0)
}

/// Adds what is left of `range` without `holes`.
fn subtract(range: IpNet, holes: &[IpNet], left: &mut Vec<IpNet>) {
    if left.len() > MOST_DENIALS || holes.iter().any(|hole| hole.contains(&range)) {
        return;
    }
    let inside: Vec<IpNet> = holes.iter().copied().filter(|hole| range.contains(hole)).collect();
    match range.subnets(range.prefix_len() + 1) {
        Ok(halves) if !inside.is_empty() => halves.for_each(|half| subtract(half, &inside, left)),
        _ => left.push(range),
    }
}

/// `default` is the operator's, which applies unless all is denied.
pub fn policy(egress: &Egress, default: &Network) -> Answer<Policy> {
    let not_a_range = |text| Kind::Invalid.because(format!("denyOut has {text:?}; write an address or a CIDR range"));
    let denied = egress.deny.iter().map(|text| range(text).ok_or_else(|| not_a_range(text)));
    let denied: Vec<IpNet> = denied.collect::<Answer<_>>()?;
    let holes: Vec<IpNet> = egress.allow.iter().filter_map(|text| range(text)).collect();
    let listed = egress.allow.iter().filter(|text| !range(text).is_some_and(|range| is_everything(&range)));
    let allow: Vec<Rule> = listed.map(|text| text.parse()).collect::<Result<_, _>>()?;

    if holes.iter().any(is_everything) {
        return Ok(Network { public: default.public, allow }.into());
    }
    if egress.internet == Some(false) || denied.iter().any(is_everything) {
        return Ok(Network::only(allow).into());
    }
    if !denied.is_empty() && holes.len() < egress.allow.len() {
        return Err(not_honoured("allowOut", "a name there wins only over a denial of 0.0.0.0/0; give its addresses"));
    }
    let mut left = Vec::new();
    denied.into_iter().for_each(|range| subtract(range, &holes, &mut left));
    if left.len() > MOST_DENIALS {
        return Err(Kind::Invalid.because("allowOut makes too many holes in denyOut; deny 0.0.0.0/0, or use fewer"));
    }
    let deny = left.iter().map(|range| range.to_string().parse()).collect::<Result<_, _>>()?;
    Ok(Policy { network: Network { public: default.public, allow }, deny })
}

/// The new rules take the place of all earlier ones, and close the connections that they no longer allow.
pub async fn update(front: &Front, hosted: &Hosted, rules: Rules) -> Answer<Response> {
    if rules.allow_public_traffic.is_some() || rules.mask_request_host.is_some() {
        return Err(not_honoured("allowPublicTraffic` or `maskRequestHost", "give those when the sandbox is created"));
    }
    running_info(front, hosted).await?;
    let client = front.client();
    let settings = Settings { egress: rules.egress(None)?, ..hosted.facts.settings.clone() };
    let Policy { network, deny } = policy(&settings.egress, &client.settings().net)?;
    let labels = [settings.label()].into();
    let changes = Changes { network: Some(network), deny: Some(deny), labels, ..Changes::default() };
    front.gate.permits.check_changes(&changes)?;
    client.update(hosted.name(), changes).await?;
    done()
}

#[cfg(test)]
mod tests {
    use berth_client::Transport;

    use super::*;

    fn egress(allow: &[&str], deny: &[&str]) -> Egress {
        let texts = |rules: &[&str]| rules.iter().map(|rule| rule.to_string()).collect();
        Egress { internet: None, allow: texts(allow), deny: texts(deny) }
    }

    /// Which of a few addresses the keeper would dial.
    fn reached(egress: &Egress, default: Network) -> String {
        let policy = policy(egress, &default).unwrap();
        let dials = |address: &&str| {
            let to = format!("{address}:443").parse().unwrap();
            policy.decide(Transport::Tcp, to, &[], &[]).dial.is_some()
        };
        ["1.1.1.1", "8.8.8.8", "8.8.8.9", "8.8.4.4", "10.0.0.1"].into_iter().filter(dials).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn what_is_allowed_wins_over_what_is_denied() {
        for (allow, deny, expected) in [
            (&[][..], &[][..], "1.1.1.1 8.8.8.8 8.8.8.9 8.8.4.4"),
            (&[], &["8.8.8.8"], "1.1.1.1 8.8.8.9 8.8.4.4"),
            (&[], &["0.0.0.0/0"], ""),
            (&["1.1.1.1", "example.com"], &["0.0.0.0/0"], "1.1.1.1"),
            (&["8.8.8.8"], &["8.0.0.0/8"], "1.1.1.1 8.8.8.8"),
            (&["8.8.0.0/16"], &["8.8.8.8", "1.1.1.0/24"], "8.8.8.8 8.8.8.9 8.8.4.4"),
            (&["0.0.0.0/0"], &["8.8.8.8"], "1.1.1.1 8.8.8.8 8.8.8.9 8.8.4.4"),
        ] {
            assert_eq!(reached(&egress(allow, deny), Network::public()), expected, "{allow:?} {deny:?}");
        }
    }

    #[test]
    fn no_internet_leaves_only_what_is_listed_and_the_default_is_the_operators() {
        assert_eq!(
            reached(&Egress { internet: Some(false), ..egress(&["8.8.4.4"], &[]) }, Network::public()),
            "8.8.4.4"
        );
        assert_eq!(reached(&Egress { internet: Some(true), ..Egress::default() }, Network::none()), "");
    }

    #[test]
    fn rules_that_cannot_be_kept_are_refused() {
        for (allow, deny) in [(&["example.com"][..], &["8.8.8.8"][..]), (&[], &["example.com"]), (&["a b"], &[])] {
            assert_eq!(policy(&egress(allow, deny), &Network::public()).unwrap_err().kind, Kind::Invalid);
        }
    }
}
