//! What every request shares.

use std::ops::Deref;
use std::sync::Arc;

use berth_serving::Gate;

use super::metrics::Metrics;

#[derive(Clone)]
pub struct Api {
    pub gate: Arc<Gate>,
    pub metrics: Arc<Metrics>,
}

impl Deref for Api {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.gate
    }
}
