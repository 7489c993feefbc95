//! Which addresses are public, and which a range opens.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// IANA's special-purpose ranges, multicast, and Azure's metadata address.
#[rustfmt::skip]
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| parse(&[
    "0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "168.63.129.16/32", "169.254.0.0/16", "172.16.0.0/12",
    "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24",
    "203.0.113.0/24", "224.0.0.0/3", "2001::/23", "2001:db8::/32", "2002::/16", "3ffe::/16", "3fff::/20",
]));

/// The host's loopback, and the link-local ranges with their metadata services.
static GUARDED: LazyLock<Vec<IpNet>> =
    LazyLock::new(|| parse(&["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "::/127", "fe80::/10"]));

static GLOBAL_UNICAST: LazyLock<IpNet> = LazyLock::new(|| parse(&["2000::/3"])[0]);

const NAT64_PREFIX: [u16; 6] = [0x64, 0xff9b, 0, 0, 0, 0];

fn parse(ranges: &[&str]) -> Vec<IpNet> {
    ranges.iter().map(|range| range.parse().expect("the ranges above are valid")).collect()
}

/// `own` are the host's addresses, none of which counts as public.
pub fn is_public(address: IpAddr, own: &[IpAddr]) -> bool {
    match behind_nat64(address) {
        address @ IpAddr::V6(_) if !GLOBAL_UNICAST.contains(&address) => false,
        address => !own.contains(&address) && !NOT_PUBLIC.iter().any(|range| range.contains(&address)),
    }
}

pub fn has_public(range: IpNet) -> bool {
    let is_elsewhere = range.addr().is_ipv6() && !range.contains(&*GLOBAL_UNICAST) && !GLOBAL_UNICAST.contains(&range);
    !is_elsewhere && !NOT_PUBLIC.iter().any(|special| special.contains(&range))
}

pub fn is_all_public(range: IpNet, own: &[IpAddr]) -> bool {
    let is_elsewhere = range.addr().is_ipv6() && !GLOBAL_UNICAST.contains(&range);
    let overlaps = |special: &IpNet| special.contains(&range) || range.contains(special);
    !is_elsewhere && !NOT_PUBLIC.iter().any(overlaps) && !own.iter().any(|address| range.contains(address))
}

pub fn leads_into(range: IpNet, address: IpAddr) -> bool {
    range.contains(&address) || range.contains(&behind_nat64(address))
}

/// NAT64 leads to the IPv4 address at its end. Any other leads to itself.
fn behind_nat64(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments().starts_with(&NAT64_PREFIX) => Ipv4Addr::from_bits(v6.to_bits() as u32).into(),
        _ => address,
    }
}

/// A wide range leaves the guarded ones out; a range within one of them opens that much of it.
pub fn opens(range: IpNet, address: IpAddr) -> bool {
    range.contains(&address) && GUARDED.iter().all(|guarded| !guarded.contains(&address) || guarded.contains(&range))
}
