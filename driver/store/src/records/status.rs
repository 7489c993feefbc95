//! `state.json`.

use std::net::SocketAddr;

use berth_model::{Engine, Port, Protocol, State, Status, Transport};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct StatusRecord {
    state: State,
    reason: Option<String>,
    generation: u64,
    engine: Option<Engine>,
    keeper_pid: Option<i32>,
    vmm_pid: Option<i32>,
    ports: Vec<PortRecord>,
    /// A keeper of protocol 1 writes none.
    #[serde(default)]
    protocol: Protocol,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires_at: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct PortRecord {
    host: SocketAddr,
    guest: u16,
    /// In a spec, [`Feature::Udp`](crate::format::Feature::Udp).
    #[serde(default, skip_serializing_if = "Transport::is_tcp")]
    transport: Transport,
}

impl From<Port> for PortRecord {
    fn from(Port { host, guest, transport }: Port) -> Self {
        Self { host, guest, transport }
    }
}

impl From<PortRecord> for Port {
    fn from(PortRecord { host, guest, transport }: PortRecord) -> Self {
        Self { host, guest, transport }
    }
}

impl From<Status> for StatusRecord {
    fn from(status: Status) -> Self {
        let Status {
            state,
            reason,
            generation,
            engine,
            keeper_pid,
            vmm_pid,
            ports,
            protocol,
            expires_at,
            suspended: _,
        } = status;
        let ports = ports.into_iter().map(Into::into).collect();
        Self { state, reason, generation, engine, keeper_pid, vmm_pid, ports, protocol, expires_at }
    }
}

impl From<StatusRecord> for Status {
    fn from(record: StatusRecord) -> Self {
        let StatusRecord { state, reason, generation, engine, keeper_pid, vmm_pid, ports, protocol, expires_at } =
            record;
        let ports = ports.into_iter().map(Into::into).collect();
        Self { state, reason, generation, engine, keeper_pid, vmm_pid, ports, protocol, expires_at, suspended: false }
    }
}
