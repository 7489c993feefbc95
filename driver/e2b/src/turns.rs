//! Lets requests about one thing take turns, in the order in which they came.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub struct Turns(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl Turns {
    pub async fn take(&self, thing: &str) -> OwnedMutexGuard<()> {
        self.lock_for(thing).lock_owned().await
    }

    fn lock_for(&self, thing: &str) -> Arc<Mutex<()>> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(thing).and_then(Weak::upgrade) {
            return lock;
        }
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = Arc::default();
        locks.insert(thing.into(), Arc::downgrade(&lock));
        lock
    }
}
