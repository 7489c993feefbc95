//! A secret in `spec.json`, and the values in `secrets.json`.

use berth_model::{Rule, Secret, SecretValue};
use serde::{Deserialize, Serialize};

/// It has no value, since a spec is copied into each snapshot.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SecretRecord {
    name: String,
    hosts: Vec<Rule>,
    placeholder: String,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct ValuesRecord {
    pub secrets: Vec<ValueRecord>,
}

/// A value is good only for the hosts that it was given for.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct ValueRecord {
    pub name: String,
    pub hosts: Vec<Rule>,
    pub value: SecretValue,
}

impl From<Secret> for SecretRecord {
    fn from(Secret { name, hosts, placeholder, value: _ }: Secret) -> Self {
        Self { name, hosts, placeholder }
    }
}

impl From<SecretRecord> for Secret {
    fn from(SecretRecord { name, hosts, placeholder }: SecretRecord) -> Self {
        Self { name, hosts, placeholder, value: SecretValue::default() }
    }
}
