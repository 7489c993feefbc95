//! Leases: a sandbox that has one is removed unless that is renewed in time.

use std::ops::RangeInclusive;
use std::time::Duration;

use berth_model::call::Call;
use berth_model::{Capability, Code, Error, Name, Result};

use crate::client::Client;
use crate::keeper::Keeper;

const TERMS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(30 * 24 * 3600);

pub fn check_lease(term: Duration) -> Result<Duration> {
    if TERMS.contains(&term) {
        Ok(term)
    } else {
        Err(Error::invalid("a lease lasts from 1 second to 30 days; change it"))
    }
}

impl Client {
    /// Gives the sandbox a lease that counts from now, or with `None` ends its lease and lets it stay.
    pub async fn lease(&self, name: &Name, term: Option<Duration>) -> Result {
        term.map(check_lease).transpose()?;
        let sandbox = self.open(name)?;
        // A keeper that starts later finds it there.
        sandbox.folder.set_lease(term)?;
        if Keeper::find(&sandbox.folder)?.is_none() {
            return Ok(());
        }
        let tell = async {
            // One that has only just begun may not have made its offer yet.
            if sandbox.require(Capability::Lease).is_err() {
                sandbox.require_of_guest(Capability::Lease).await?;
            }
            sandbox.ask(Call::Lease(term)).await
        };
        match tell.await {
            Err(error) if error.code() == Code::Outdated => sandbox.folder.set_lease(None).and(Err(error)),
            // That keeper has ended, and may have removed the sandbox.
            Err(error) if matches!(error.code(), Code::NotRunning | Code::Disconnected | Code::Stale) => {
                self.open(name).map(drop)
            }
            told => told,
        }
    }

    /// The sandboxes whose lease seems to have lapsed. After the host has slept, one may yet be renewed.
    pub fn lapsed_leases(&self) -> Result<Vec<Name>> {
        let mut names = self.names()?;
        names.retain(|name| matches!(self.home().sandbox(name).lease_has_lapsed(), Ok(true)));
        Ok(names)
    }
}
