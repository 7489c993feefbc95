//! When a sandbox's time is up. Times are those of a clock that also counts while the host sleeps.

use std::time::Duration;

use berth_model::{Expiry, text};

/// The longest between two looks, and so the most by which an expiry is late.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// After an action that has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Timers {
    pub expiry: Expiry,
    deadline: Option<Duration>,
    /// The last look at which it was, or had been, in use.
    used_at: Duration,
    /// Since the last look.
    was_used: bool,
    not_before: Duration,
    lease: Option<Lease>,
}

#[derive(Debug)]
struct Lease {
    term: Duration,
    left: Duration,
    looked_at: Duration,
}

impl Timers {
    /// The time without use starts over, and with `restarts_ttl` so does the other.
    pub fn set(&mut self, expiry: Expiry, restarts_ttl: bool, now: Duration) {
        if restarts_ttl {
            self.deadline = expiry.ttl.map(|ttl| now + ttl);
        }
        self.expiry = expiry;
        self.used_at = now;
        self.not_before = now;
    }

    pub fn set_lease(&mut self, term: Option<Duration>, now: Duration) {
        self.lease = term.map(|term| Lease { term, left: term, looked_at: now });
    }

    /// Why its lease has lapsed, if it has.
    pub fn look_at_lease(&mut self, now: Duration) -> Option<String> {
        let lease = self.lease.as_mut()?;
        // While the host sleeps, whoever holds the lease cannot renew it.
        let awake = now.saturating_sub(lease.looked_at).min(2 * LOOK_INTERVAL);
        lease.left = lease.left.saturating_sub(awake);
        lease.looked_at = now;
        lease.left.is_zero().then(|| format!("its lease was not renewed for {}", text::duration(lease.term)))
    }

    pub fn note_use(&mut self) {
        self.was_used = true;
    }

    /// `None` if it never expires.
    pub fn look_interval(&self) -> Option<Duration> {
        (self.expiry.ttl.is_some() || self.expiry.idle.is_some() || self.lease.is_some()).then_some(LOOK_INTERVAL)
    }

    /// Why its time is up, if it is.
    pub fn look(&mut self, has_client: bool, now: Duration) -> Option<String> {
        if std::mem::take(&mut self.was_used) || has_client {
            self.used_at = now;
        }
        let why = match (self.expiry.ttl.zip(self.deadline), self.expiry.idle) {
            _ if now < self.not_before => return None,
            (Some((ttl, deadline)), _) if now >= deadline => {
                format!("its --ttl of {} {}", text::duration(ttl), berth_model::Status::TOO_LATE)
            }
            (_, Some(idle)) if now >= self.used_at + idle => format!("it was idle for {}", text::duration(idle)),
            _ => return None,
        };
        self.not_before = now + RETRY_INTERVAL;
        Some(why)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn timers(ttl: Option<u64>, idle: Option<u64>) -> Timers {
        let mut timers = Timers::default();
        timers.set(Expiry { ttl: ttl.map(at), idle: idle.map(at), ..Expiry::default() }, true, at(100));
        timers
    }

    #[test]
    fn a_deadline_passes_whoever_is_attached_and_however_long_nobody_looked() {
        let mut timers = timers(Some(60), None);
        assert_eq!(timers.look(true, at(159)), None);
        assert_eq!(timers.look(true, at(90_000)).unwrap(), "its --ttl of 1m had passed");
    }

    #[test]
    fn a_client_or_a_byte_starts_the_idle_time_over() {
        let mut timers = timers(None, Some(10));
        assert_eq!(timers.look(true, at(150)), None);
        timers.note_use();
        assert_eq!(timers.look(false, at(200)), None);
        assert_eq!(timers.look(false, at(209)), None);
        assert_eq!(timers.look(false, at(210)).unwrap(), "it was idle for 10s");
    }

    #[test]
    fn a_change_to_something_else_leaves_the_deadline() {
        let mut timers = timers(Some(60), None);
        timers.set(Expiry { idle: Some(at(600)), ..timers.expiry }, false, at(150));
        assert!(timers.look(false, at(160)).is_some());
    }

    #[test]
    fn a_lease_lapses_unless_it_is_renewed_and_the_hosts_sleep_does_not_count() {
        let mut timers = timers(None, None);
        timers.set_lease(Some(at(3)), at(100));
        assert_eq!(timers.look_at_lease(at(101)), None);
        assert_eq!(timers.look_at_lease(at(9000)), None);
        timers.set_lease(Some(at(3)), at(9000));
        assert_eq!([9001, 9002].map(|now| timers.look_at_lease(at(now))), [None, None]);
        assert_eq!(timers.look_at_lease(at(9003)).unwrap(), "its lease was not renewed for 3s");
    }

    #[test]
    fn an_action_is_not_tried_again_at_once() {
        let mut timers = timers(Some(1), None);
        assert!(timers.look(false, at(101)).is_some());
        assert_eq!(timers.look(false, at(102)), None);
        assert!(timers.look(false, at(131)).is_some());
    }
}
