//! Resolves names for a guest. The keeper builds each query anew, so nothing but the name and type leaves.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use berth_protocol::{HOST_ALIAS, HOST_ALIAS_ADDRESS};
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;

use crate::{Network, text};

/// How long one resolver has before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(4);
const DATAGRAM: u16 = 1232;

#[derive(Debug, Default)]
pub struct Resolution {
    /// Empty if the request was no query.
    pub response: Vec<u8>,
    pub name: String,
    pub denied: bool,
    pub addresses: Vec<IpAddr>,
}

pub fn system_resolvers() -> Vec<SocketAddr> {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let servers =
        text.lines().filter_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok());
    servers.map(|address| SocketAddr::new(address, 53)).collect()
}

/// Answers one request from a guest. The answer to a `datagram` is cut to the size that the request announces.
pub async fn resolve(request: &[u8], datagram: bool, network: &Network, resolvers: &[SocketAddr]) -> Resolution {
    let Ok(request) = Message::from_vec(request) else { return Resolution::default() };
    let ([query], OpCode::Query) = (&request.queries[..], request.metadata.op_code) else {
        return Resolution::default();
    };
    let ascii = query.name().to_lowercase().to_ascii();
    // A dot inside a label must not pass for the border of an allowed domain.
    let (name, escaped) = (ascii.trim_end_matches('.').to_owned(), ascii.contains('\\'));
    let denied = name != HOST_ALIAS && (escaped || !network.may_resolve(&name));
    let mut response = Message::response(request.metadata.id, OpCode::Query);
    response.add_query(query.clone());
    (response.metadata.recursion_desired, response.metadata.recursion_available) =
        (request.metadata.recursion_desired, true);
    if denied {
        // A refusal would only make the guest's library ask again.
        response.metadata.response_code = ResponseCode::NXDomain;
    } else if name == HOST_ALIAS {
        let record = Record::from_rdata(query.name().clone(), 60, RData::A(HOST_ALIAS_ADDRESS.into()));
        response.answers.extend((query.query_type() == RecordType::A).then_some(record));
    } else if let Ok(Some(answer)) = tokio::time::timeout(PATIENCE, ask_all(query, resolvers)).await {
        (response.metadata.response_code, response.answers, response.authorities) =
            (answer.metadata.response_code, answer.answers, answer.authorities);
    } else {
        response.metadata.response_code = ResponseCode::ServFail;
    }
    let addresses = response.answers.iter().filter_map(|record| record.data.ip_addr()).collect();
    let mut bytes = response.to_vec().unwrap_or_default();
    if datagram && bytes.len() > request.max_payload().into() {
        (response.metadata.truncation, response.answers, response.authorities) = (true, Vec::new(), Vec::new());
        bytes = response.to_vec().unwrap_or_default();
    }
    Resolution { response: bytes, name, denied, addresses }
}

/// The first useful answer. A resolver that fails hands over at once, and a silent one after its head start.
async fn ask_all(query: &Query, resolvers: &[SocketAddr]) -> Option<Message> {
    let (mut asked, mut waiting) = (JoinSet::new(), resolvers.iter().chain(resolvers));
    loop {
        let more = waiting
            .next()
            .map(|resolver| asked.spawn(ask(Query::query(query.name().to_lowercase(), query.query_type()), *resolver)))
            .is_some();
        tokio::select! {
            result = asked.join_next() => if let Ok(Ok(answer)) = result? {
                return Some(answer);
            },
            () = tokio::time::sleep(HEAD_START), if more => {}
        }
    }
}

async fn ask(query: Query, resolver: SocketAddr) -> io::Result<Message> {
    let mut request = Message::new(u16::from_ne_bytes(text::random()), MessageType::Query, OpCode::Query);
    request.metadata.recursion_desired = true;
    request.add_query(query).set_edns(Edns::new().set_max_payload(DATAGRAM).clone());
    let bytes = request.to_vec().map_err(io::Error::other)?;
    let fitting = |bytes: &[u8]| {
        Message::from_vec(bytes)
            .ok()
            .filter(|answer| answer.metadata.id == request.metadata.id && answer.queries == request.queries)
    };
    let any: IpAddr = if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut buffer) = (UdpSocket::bind(SocketAddr::new(any, 0)).await?, vec![0; 4096]);
    socket.connect(resolver).await?;
    socket.send(&bytes).await?;
    let len = socket.recv(&mut buffer).await?;
    let mut answer = fitting(&buffer[..len]);
    if answer.as_ref().is_none_or(|answer| answer.metadata.truncation) {
        let mut stream = TcpStream::connect(resolver).await?;
        stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), &bytes[..]].concat()).await?;
        buffer.resize(stream.read_u16().await?.into(), 0);
        stream.read_exact(&mut buffer).await?;
        answer = fitting(&buffer);
    }
    let useful =
        |answer: &Message| matches!(answer.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain);
    answer.filter(useful).ok_or_else(|| io::Error::other("the resolver has no answer"))
}
