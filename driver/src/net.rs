//! The host's side of a guest's outbound network: what is allowed, and how names are resolved.

pub mod policy {
    //! Which names a guest may look up, and which addresses the keeper dials for it.

    pub use berth_model::Verdict;
    pub use berth_runtime::interfaces::own_addresses;

    pub use crate::released::network::{Network, Rule};
}

pub mod dns {
    //! Resolves names as a keeper does for its guest.

    use std::net::SocketAddr;

    pub use berth_keeper::egress::dns::Resolution;
    pub use berth_keeper::egress::system_resolvers;

    use crate::released::network::Network;

    /// Answers one request. The answer to a `datagram` is cut to the size that the request announces.
    pub async fn resolve(request: &[u8], datagram: bool, network: &Network, resolvers: &[SocketAddr]) -> Resolution {
        berth_keeper::egress::dns::resolve(request, datagram, &network.to_model().into(), resolvers, |_| None).await
    }
}
