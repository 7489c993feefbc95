//! Resolves names for a guest. The keeper builds each query anew, so nothing but the name and type leaves.
//!
//! A resolver crate would ask its servers in turn or all at once. Here each has a head start and is then joined by
//! the next, so a dead first server costs half a second and a live one is the only one to hear the name.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use berth_model::{HOST_ALIAS, HOST_ALIAS_ADDRESS, Policy};
use berth_store::random;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tracing::{debug, warn};

/// How long one resolver has before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(4);
/// The size of answer that fits any path without fragments.
const MAX_DATAGRAM: u16 = 1232;
/// Of the answers that the keeper makes up.
const OWN_TTL: u32 = 60;

#[derive(Debug, Default)]
pub struct Resolution {
    /// Empty if the request was no query.
    pub response: Vec<u8>,
    pub name: String,
    pub denied: bool,
    pub addresses: Vec<IpAddr>,
}

/// Answers one request from a guest. The answer to a `datagram` is cut to the size that the request announces.
///
/// A name for which `stand_in` gives an address has that one alone.
pub async fn resolve(
    request: &[u8],
    datagram: bool,
    policy: &Policy,
    resolvers: &[SocketAddr],
    stand_in: impl Fn(&str) -> Option<Ipv4Addr>,
) -> Resolution {
    let Ok(request) = Message::from_vec(request) else { return Resolution::default() };
    let ([query], OpCode::Query) = (&request.queries[..], request.metadata.op_code) else {
        return Resolution::default();
    };
    let name = query.name().to_lowercase().to_ascii().trim_end_matches('.').to_owned();
    let denied = policy.forbids_name(&name).is_some();
    let own_address = match query.query_type() {
        _ if name == HOST_ALIAS => Some(HOST_ALIAS_ADDRESS),
        RecordType::A | RecordType::AAAA if !denied => stand_in(&name),
        _ => None,
    };

    let mut response = Message::response(request.metadata.id, OpCode::Query);
    response.add_query(query.clone());
    response.metadata.recursion_desired = request.metadata.recursion_desired;
    response.metadata.recursion_available = true;
    if denied {
        // A refusal would only make the guest's library ask again.
        response.metadata.response_code = ResponseCode::NXDomain;
    } else if let Some(address) = own_address {
        if query.query_type() == RecordType::A {
            response.answers.push(Record::from_rdata(query.name().clone(), OWN_TTL, RData::A(address.into())));
        }
    } else if let Ok(Some(answer)) = tokio::time::timeout(TIMEOUT, ask_all(query, resolvers)).await {
        response.metadata.response_code = answer.metadata.response_code;
        response.answers = answer.answers;
        response.authorities = answer.authorities;
    } else {
        warn!(name, ?resolvers, "no resolver answered");
        response.metadata.response_code = ResponseCode::ServFail;
    }
    let addresses = response.answers.iter().filter_map(|record| record.data.ip_addr()).collect();
    let limit = if datagram { request.max_payload().into() } else { usize::MAX };
    let response = encode_within(response, limit).unwrap_or_else(|error| {
        warn!(%error, name, "cannot encode an answer");
        Vec::new()
    });
    Resolution { response, name, denied, addresses }
}

/// None if no resolver knows the name. It waits for as long as they are silent.
pub(super) async fn addresses_of(name: &str, resolvers: &[SocketAddr]) -> Vec<IpAddr> {
    let Ok(name) = Name::from_ascii(format!("{name}.")) else { return Vec::new() };
    let [v4, v6] = [RecordType::A, RecordType::AAAA].map(|kind| Query::query(name.clone(), kind));
    let (v4, v6) = tokio::join!(ask_all(&v4, resolvers), ask_all(&v6, resolvers));
    v4.iter().chain(&v6).flat_map(|answer| &answer.answers).filter_map(|record| record.data.ip_addr()).collect()
}

fn encode_within(mut response: Message, limit: usize) -> io::Result<Vec<u8>> {
    let bytes = response.to_vec().map_err(io::Error::other)?;
    if bytes.len() <= limit {
        return Ok(bytes);
    }
    response.metadata.truncation = true;
    response.answers.clear();
    response.authorities.clear();
    response.to_vec().map_err(io::Error::other)
}

/// The first useful answer. A resolver that fails hands over at once, and a silent one after its head start.
async fn ask_all(query: &Query, resolvers: &[SocketAddr]) -> Option<Message> {
    let mut asked = JoinSet::new();
    // Each is asked twice, because a datagram may be lost.
    let mut waiting = resolvers.iter().chain(resolvers);
    loop {
        let next = waiting.next();
        if let Some(resolver) = next {
            asked.spawn(ask(Query::query(query.name().to_lowercase(), query.query_type()), *resolver));
        }
        tokio::select! {
            result = asked.join_next() => match result? {
                Ok(Ok(answer)) => return Some(answer),
                failure => debug!(?failure, "a resolver failed"),
            },
            () = tokio::time::sleep(HEAD_START), if next.is_some() => {}
        }
    }
}

async fn ask(query: Query, resolver: SocketAddr) -> io::Result<Message> {
    let mut request = Message::new(u16::from_ne_bytes(random::bytes()), MessageType::Query, OpCode::Query);
    request.metadata.recursion_desired = true;
    request.add_query(query).set_edns(Edns::new().set_max_payload(MAX_DATAGRAM).clone());
    let bytes = request.to_vec().map_err(io::Error::other)?;
    let answer = match answer_to(&request, &over_udp(&bytes, resolver).await?) {
        Some(answer) if !answer.metadata.truncation => Some(answer),
        _ => answer_to(&request, &over_tcp(&bytes, resolver).await?),
    };
    match answer {
        Some(answer) if matches!(answer.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain) => {
            Ok(answer)
        }
        _ => Err(io::Error::other(format!("{resolver} has no answer"))),
    }
}

fn answer_to(request: &Message, bytes: &[u8]) -> Option<Message> {
    let answer = Message::from_vec(bytes).ok()?;
    (answer.metadata.id == request.metadata.id && answer.queries == request.queries).then_some(answer)
}

async fn over_udp(request: &[u8], resolver: SocketAddr) -> io::Result<Vec<u8>> {
    let any: IpAddr = if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
    socket.connect(resolver).await?;
    socket.send(request).await?;
    let mut answer = Vec::with_capacity(4096);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn over_tcp(request: &[u8], resolver: SocketAddr) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(resolver).await?;
    stream.write_all(&[&(request.len() as u16).to_be_bytes(), request].concat()).await?;
    let mut answer = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut answer).await?;
    Ok(answer)
}
