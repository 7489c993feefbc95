//! Reads the headers of a TCP or UDP packet.

use std::net::{IpAddr, SocketAddr};

use zerocopy::FromBytes;
use zerocopy::network_endian::{U16, U32};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Addresses {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

/// One attempt to connect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Syn {
    pub addresses: Addresses,
    first_sequence: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Datagram<'a> {
    pub addresses: Addresses,
    pub payload: &'a [u8],
}

#[derive(FromBytes)]
#[repr(C)]
struct Ipv4Header {
    version_and_words: u8,
    _up_to_protocol: [u8; 8],
    protocol: u8,
    _checksum: U16,
    source: [u8; 4],
    destination: [u8; 4],
}

#[derive(FromBytes)]
#[repr(C)]
struct Ipv6Header {
    _up_to_protocol: [u8; 6],
    protocol: u8,
    _hop_limit: u8,
    source: [u8; 16],
    destination: [u8; 16],
}

#[derive(FromBytes)]
#[repr(C)]
struct Ports {
    source: U16,
    destination: U16,
}

/// What follows the ports in a UDP header.
#[derive(FromBytes)]
#[repr(C)]
struct UdpRest {
    len: U16,
    _checksum: U16,
}

/// Also returns what follows the ports. `None` if the packet is cut short, or has an extension header of IPv6.
fn addresses(packet: &[u8], wanted: i32) -> Option<(Addresses, &[u8])> {
    let (protocol, source, destination, segment): (u8, IpAddr, IpAddr, _) = if packet.first()? >> 4 == 4 {
        let (header, _) = Ipv4Header::read_from_prefix(packet).ok()?;
        let segment = packet.get(usize::from(header.version_and_words & 15) * 4..)?;
        (header.protocol, header.source.into(), header.destination.into(), segment)
    } else {
        let (header, segment) = Ipv6Header::read_from_prefix(packet).ok()?;
        (header.protocol, header.source.into(), header.destination.into(), segment)
    };
    let (ports, rest) = Ports::read_from_prefix(segment).ok()?;
    let addresses = Addresses {
        source: SocketAddr::new(source, ports.source.get()),
        destination: SocketAddr::new(destination, ports.destination.get()),
    };
    (i32::from(protocol) == wanted).then_some((addresses, rest))
}

impl Syn {
    pub fn of(packet: &[u8]) -> Option<Self> {
        let (addresses, rest) = addresses(packet, libc::IPPROTO_TCP)?;
        let (sequence, _) = U32::read_from_prefix(rest).ok()?;
        Some(Self { addresses, first_sequence: sequence.get() })
    }
}

impl<'a> Datagram<'a> {
    pub fn of(packet: &'a [u8]) -> Option<Self> {
        let (addresses, rest) = addresses(packet, libc::IPPROTO_UDP)?;
        let (header, payload) = UdpRest::read_from_prefix(rest).ok()?;
        let len = usize::from(header.len.get()).checked_sub(size_of::<Ports>() + size_of::<UdpRest>())?;
        Some(Self { addresses, payload: payload.get(..len)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ports_are_found_behind_ip_options_and_a_short_packet_has_none() {
        let packet = |protocol, rest: &[u8]| {
            let options = [1; 4];
            [&[0x46][..], &[0; 8], &[protocol, 0, 0, 10, 0, 0, 1, 192, 0, 2, 7], &options, &[0x80, 0, 1, 0xbb], rest]
                .concat()
        };
        let (tcp, udp) = (packet(6, &[0, 0, 0, 9]), packet(17, b"\0\x0a\0\0hi"));
        let addresses =
            Addresses { source: "10.0.0.1:32768".parse().unwrap(), destination: "192.0.2.7:443".parse().unwrap() };
        assert_eq!((Syn::of(&tcp), Syn::of(&udp)), (Some(Syn { addresses, first_sequence: 9 }), None));
        assert_eq!(Datagram::of(&udp), Some(Datagram { addresses, payload: b"hi" }));
        assert!((0..tcp.len()).all(|len| Syn::of(&tcp[..len]).is_none()));
        assert!((0..udp.len()).all(|len| Datagram::of(&udp[..len]).is_none()));
    }
}
