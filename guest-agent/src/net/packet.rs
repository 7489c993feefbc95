//! Reads the start of a TCP packet.

use std::net::{IpAddr, SocketAddr};

use zerocopy::FromBytes;
use zerocopy::network_endian::{U16, U32};

/// One attempt to connect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Flow {
    pub destination: SocketAddr,
    source_port: u16,
    first_sequence: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct Ipv4Header {
    version_and_words: u8,
    _up_to_source: [u8; 15],
    destination: [u8; 4],
}

#[derive(FromBytes)]
#[repr(C)]
struct Ipv6Header {
    _up_to_source: [u8; 24],
    destination: [u8; 16],
}

#[derive(FromBytes)]
#[repr(C)]
struct TcpStart {
    source_port: U16,
    destination_port: U16,
    sequence: U32,
}

impl Flow {
    /// `None` if the packet is cut short.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let (address, segment) = if packet.first()? >> 4 == 4 {
            let (header, _) = Ipv4Header::read_from_prefix(packet).ok()?;
            (IpAddr::from(header.destination), packet.get(usize::from(header.version_and_words & 15) * 4..)?)
        } else {
            let (header, segment) = Ipv6Header::read_from_prefix(packet).ok()?;
            (IpAddr::from(header.destination), segment)
        };
        let (tcp, _) = TcpStart::read_from_prefix(segment).ok()?;
        Some(Self {
            destination: SocketAddr::new(address, tcp.destination_port.get()),
            source_port: tcp.source_port.get(),
            first_sequence: tcp.sequence.get(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ports_are_found_behind_ip_options_and_a_short_packet_has_no_flow() {
        let options = [1; 4];
        let packet = [&[0x46][..], &[0; 15], &[192, 0, 2, 7], &options, &[0x80, 0, 1, 0xbb, 0, 0, 0, 9]].concat();
        let flow = Flow { destination: "192.0.2.7:443".parse().unwrap(), source_port: 0x8000, first_sequence: 9 };
        assert_eq!(Flow::of(&packet), Some(flow));
        assert!((0..packet.len()).all(|len| Flow::of(&packet[..len]).is_none()));
    }
}
