//! Tells the rules the time, for as long as the sandbox can expire.

use std::time::{Duration, SystemTime};

use berth_model::{Expiry, Refusal, text};
use nix::time::ClockId;

use crate::rules::Generation;
use crate::shared::Shared;

/// Unlike tokio's clock, it counts while the host sleeps.
fn now() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock").into()
}

pub fn set(shared: &Shared, expiry: Expiry, restarts_ttl: bool) {
    if restarts_ttl {
        let expires_at = expiry.ttl.map(|ttl| text::timestamp(SystemTime::now() + ttl));
        shared.journal(|journal| journal.change_status(|status| status.expires_at = expires_at));
    }
    shared.update(|rules| rules.set_expiry(expiry, restarts_ttl, now()));
}

pub fn set_lease(shared: &Shared, term: Option<Duration>) -> Result<(), Refusal> {
    shared.update(|rules| rules.set_lease(term, now()))
}

pub async fn run(shared: Shared) -> std::convert::Infallible {
    loop {
        tokio::time::sleep(shared.until(|rules| Generation::look_interval(rules)).await).await;
        shared.update(|rules| rules.look_at_time(now()));
    }
}
