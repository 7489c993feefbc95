//! Decides whether a guest's connection is made, and by which way.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use berth_model::{HOST_ALIAS, HOST_ALIAS_ADDRESS, Policy, Proxy, Transport, Verdict};
use parking_lot::Mutex;
use tracing::{info, warn};

use super::connect::Route;
use super::dns::{self, Resolution};
use super::host;
use super::names::{self, Names};

/// How long the host's resolvers get for a name that the proxy will resolve anyway.
const CHECK_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long they are then left alone, if they were silent.
const SILENCE_PAUSE: Duration = Duration::from_secs(60);

pub struct Router {
    /// Empty for the host's own.
    resolvers: Vec<SocketAddr>,
    names: Names,
    proxy: Option<Proxy>,
    silent_since: Mutex<Option<Instant>>,
}

/// What a guest has dialled.
pub struct Destination {
    pub to: SocketAddr,
    pub transport: Transport,
    /// The name for the proxy to resolve, if `to` stands for one.
    name: Option<String>,
    /// The host's own answer for that name, once it has been asked.
    addresses: Option<Vec<IpAddr>>,
}

impl Router {
    pub fn new(resolvers: Vec<SocketAddr>, names: Names, proxy: Option<Proxy>) -> Self {
        Self { resolvers, names, proxy, silent_since: Mutex::default() }
    }

    fn resolvers(&self) -> Vec<SocketAddr> {
        if self.resolvers.is_empty() { host::system_resolvers() } else { self.resolvers.clone() }
    }

    fn is_for_proxy(&self, name: &str) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.resolves(name))
    }

    pub async fn resolve(&self, request: &[u8], datagram: bool, policy: &Policy) -> Resolution {
        let stand_in = |name: &str| self.is_for_proxy(name).then(|| self.names.stand_in_for(name));
        let resolution = dns::resolve(request, datagram, policy, &self.resolvers(), stand_in).await;
        self.names.remember(&resolution.name, &resolution.addresses);
        resolution
    }

    pub fn destination(&self, to: SocketAddr, transport: Transport) -> Destination {
        let address = to.ip().to_canonical();
        let is_stand_in = self.proxy.is_some() && names::STAND_INS.contains(&address);
        let name =
            is_stand_in.then(|| self.names.of(address).into_iter().find(|name| self.is_for_proxy(name))).flatten();
        Destination { to, transport, name, addresses: None }
    }

    /// The names by which the guest can have come to the address.
    pub fn names_of(&self, destination: &Destination) -> Vec<String> {
        match (&destination.name, destination.to.ip().to_canonical()) {
            (Some(name), _) => vec![name.clone()],
            (None, address) if address == HOST_ALIAS_ADDRESS => vec![HOST_ALIAS.into()],
            (None, address) => self.names.of(address),
        }
    }

    /// Learns where a name for the proxy leads, as far as the host can tell. Returns whether there is such a name.
    pub async fn look_up(&self, destination: &mut Destination) -> bool {
        let Some(name) = &destination.name else { return false };
        destination.addresses = Some(self.addresses_of(name).await);
        true
    }

    async fn addresses_of(&self, name: &str) -> Vec<IpAddr> {
        if self.silent_since.lock().is_some_and(|since| since.elapsed() < SILENCE_PAUSE) {
            return Vec::new();
        }
        tokio::time::timeout(CHECK_TIMEOUT, dns::addresses_of(name, &self.resolvers())).await.unwrap_or_else(|_| {
            info!(name, "the host's resolvers are silent, so for now they are not asked about names for the proxy");
            *self.silent_since.lock() = Some(Instant::now());
            Vec::new()
        })
    }

    pub fn decide(&self, policy: &Policy, destination: &Destination) -> Verdict {
        let verdict = self.ask_policy(policy, destination);
        let is_proxied = |allowed| matches!(self.route(destination, allowed), Route::Through(..));
        if destination.transport == Transport::Udp
            && (destination.name.is_some() || verdict.dial.is_some_and(is_proxied))
        {
            return Verdict {
                dial: None,
                rule: "a proxy carries no UDP, and this is not in NO_PROXY".into(),
                ..verdict
            };
        }
        verdict
    }

    fn ask_policy(&self, policy: &Policy, destination: &Destination) -> Verdict {
        let Destination { to, transport, name, addresses } = destination;
        let own = berth_runtime::interfaces::own_addresses().unwrap_or_else(|error| {
            warn!(%error, %to, "cannot list the host's addresses, so this counts as one of them");
            addresses.iter().flatten().copied().chain([to.ip().to_canonical()]).collect()
        });
        let Some(name) = name else { return policy.decide(*transport, *to, &self.names.of(to.ip()), &own) };
        if addresses.as_ref().is_some_and(Vec::is_empty)
            && let Some(rule) = policy.unverifiable_denial(to.port())
        {
            return Verdict { dial: None, name: Some(name.clone()), rule };
        }
        // The proxy may pick any of its addresses.
        let by_address = |address: &IpAddr| {
            policy.decide(*transport, SocketAddr::new(*address, to.port()), std::slice::from_ref(name), &own)
        };
        let denial = addresses.iter().flatten().map(by_address).find(|verdict| verdict.dial.is_none());
        denial.unwrap_or_else(|| policy.decide_by_name(*to, name))
    }

    /// `allowed` is what the verdict says to dial.
    pub fn route(&self, destination: &Destination, allowed: SocketAddr) -> Route {
        let Some(proxy) = self.proxy.clone() else { return Route::Direct(allowed) };
        if let Some(name) = &destination.name {
            return Route::Through(proxy, format!("{name}:{}", allowed.port()));
        }
        let address = destination.to.ip().to_canonical();
        if address == HOST_ALIAS_ADDRESS || proxy.spares(address, &self.names.of(address)) {
            return Route::Direct(allowed);
        }
        Route::Through(proxy, allowed.to_string())
    }
}
