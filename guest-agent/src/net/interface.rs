//! The guest's interfaces: loopback, and the two ends of `eth0` with their addresses and default routes.

use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use berth_protocol::{GUEST_IPV4, GUEST_IPV6, HOST_ALIAS_ADDRESS};
use libc::{AF_INET, AF_INET6, IFF_NOARP, IFF_UP, RTM_DELADDR, RTM_DELROUTE, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE};
use netlink_bindings::rt_addr::{Ifaddrmsg, PushAddrAttrs};
use netlink_bindings::rt_link::{Ifinfomsg, PushLinkAttrs};
use netlink_bindings::rt_route::{PushRouteAttrs, Rtmsg};
use netlink_bindings::traits::Pusher;
use nix::sys::socket::SockProtocol;

use super::netlink::{self, CREATE, Requests, push_attribute};
use super::outside::Outside;

pub const LOOPBACK: u32 = 1;
const ETH0: u32 = 2;
/// With the index of its peer, Linux would take up to a second to notice that the link is up.
const FAR_END: u32 = 3;
/// Both ends have it and neither asks for the other's, so a packet for any address arrives.
const HARDWARE_ADDRESS: [u8; 6] = [0x02, b'b', b'e', b'r', b't', b'h'];
/// From `linux/veth.h`.
const VETH_INFO_PEER: u16 = 1;

/// The addresses of the far end.
pub const FAR_IPV4: Ipv4Addr = Ipv4Addr::new(192, 168, 127, 1);
pub const FAR_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd62, 0x6572, 0x7468, 0, 0, 0, 0, 1);
pub const RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(FAR_IPV4), 53);

pub fn create(outside: &Outside) -> io::Result<()> {
    let mut requests = Requests::default();
    requests.push(RTM_NEWLINK, 0, &link(LOOPBACK, IFF_UP));
    requests.push(RTM_NEWLINK, CREATE, &veth_pair(outside));
    // Scripts take the gateway for the host.
    configure(requests, ETH0, GUEST_IPV4, GUEST_IPV6, Some(HOST_ALIAS_ADDRESS))?;
    // The rules make the kernel track every connection, and a full table drops new ones.
    fs::write("/proc/sys/net/netfilter/nf_conntrack_max", "131072")?;
    outside.enter(|| {
        fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_time_wait", "10")?;
        // Each refusal of a datagram is to be heard.
        fs::write("/proc/sys/net/ipv4/icmp_ratemask", "0")?;
        fs::write("/proc/sys/net/ipv6/icmp/ratelimit", "0")?;
        configure(Requests::default(), FAR_END, FAR_IPV4, FAR_IPV6, None)
    })
}

/// Gives `eth0` these addresses instead of its own. The far end then stands for every other, so that the agent can
/// connect from any.
pub fn readdress(outside: &Outside, addresses: &[IpAddr]) -> io::Result<()> {
    let (mut near, mut far) = (Requests::default(), Requests::default());
    // Its default route goes with an IPv4 address.
    near.push(RTM_DELADDR, 0, &address(ETH0, AF_INET, GUEST_IPV4.into(), 24));
    near.push(RTM_DELADDR, 0, &address(ETH0, AF_INET6, GUEST_IPV6.into(), 64));
    near.push(RTM_DELROUTE, 0, &default_route(ETH0, AF_INET6, None));
    far.push(RTM_NEWLINK, 0, &link(LOOPBACK, IFF_UP));
    for (family, bits) in [(AF_INET, 32), (AF_INET6, 128)] {
        let own: Vec<_> = addresses.iter().filter(|own| own.is_ipv4() == (family == AF_INET)).collect();
        for own in &own {
            near.push(RTM_NEWADDR, CREATE, &address(ETH0, family, **own, bits));
            let header = Rtmsg { rtm_dst_len: bits, ..route_header(family, libc::RT_SCOPE_LINK) };
            let route = PushRouteAttrs::new(header.as_slice().to_vec()).push_oif(FAR_END).push_dst(**own);
            far.push(RTM_NEWROUTE, CREATE, &route.end_nested());
        }
        if !own.is_empty() {
            near.push(RTM_NEWROUTE, CREATE, &default_route(ETH0, family, None));
            far.push(RTM_DELROUTE, 0, &default_route(FAR_END, family, None));
            let header = Rtmsg { rtm_type: libc::RTN_LOCAL, ..route_header(family, libc::RT_SCOPE_HOST) };
            let route = PushRouteAttrs::new(header.as_slice().to_vec()).push_oif(LOOPBACK);
            far.push(RTM_NEWROUTE, CREATE, &route.end_nested());
        }
    }
    near.run(&netlink::open(SockProtocol::NetlinkRoute)?)?;
    outside.enter(|| far.run(&netlink::open(SockProtocol::NetlinkRoute)?))
}

/// Runs `requests`, and then sets up one end.
fn configure(
    mut requests: Requests,
    index: u32,
    ipv4: Ipv4Addr,
    ipv6: Ipv6Addr,
    gateway: Option<Ipv4Addr>,
) -> io::Result<()> {
    // Nobody would answer, and asking again would wake an idle guest.
    fs::write("/proc/sys/net/ipv6/conf/default/router_solicitations", "0")?;
    requests.push(RTM_NEWLINK, 0, &link(index, IFF_UP | IFF_NOARP));
    requests.push(RTM_NEWADDR, CREATE, &address(index, AF_INET, ipv4.into(), 24));
    requests.push(RTM_NEWROUTE, CREATE, &default_route(index, AF_INET, gateway));
    requests.push(RTM_NEWADDR, CREATE, &address(index, AF_INET6, ipv6.into(), 64));
    requests.push(RTM_NEWROUTE, CREATE, &default_route(index, AF_INET6, None));
    requests.run(&netlink::open(SockProtocol::NetlinkRoute)?)
}

fn link(index: u32, flags: i32) -> Vec<u8> {
    let flags = flags as u32;
    Ifinfomsg { ifi_index: index as i32, ifi_flags: flags, ifi_change: flags, ..Ifinfomsg::new() }.as_slice().to_vec()
}

fn veth_pair(outside: &Outside) -> Vec<u8> {
    let end = |index| PushLinkAttrs::new(link(index, 0)).push_ifname(c"eth0").push_address(&HARDWARE_ADDRESS);
    let far_end = end(FAR_END).push_net_ns_fd(outside.as_fd().as_raw_fd() as u32).end_nested();
    let mut data = Vec::new();
    push_attribute(&mut data, VETH_INFO_PEER, &far_end);
    let mut info = end(ETH0).nested_linkinfo().push_kind(c"veth");
    push_attribute(info.as_vec_mut(), libc::IFLA_INFO_DATA, &data);
    info.end_nested().end_nested()
}

fn address(index: u32, family: i32, address: IpAddr, prefix_len: u8) -> Vec<u8> {
    let header = Ifaddrmsg {
        ifa_family: family as u8,
        ifa_prefixlen: prefix_len,
        ifa_flags: libc::IFA_F_NODAD as u8,
        ifa_scope: libc::RT_SCOPE_UNIVERSE,
        ifa_index: index,
    };
    PushAddrAttrs::new(header.as_slice().to_vec()).push_local(address).end_nested()
}

fn route_header(family: i32, scope: u8) -> Rtmsg {
    Rtmsg {
        rtm_family: family as u8,
        rtm_table: libc::RT_TABLE_MAIN,
        rtm_protocol: libc::RTPROT_BOOT,
        rtm_scope: scope,
        rtm_type: libc::RTN_UNICAST,
        ..Rtmsg::new()
    }
}

fn default_route(index: u32, family: i32, gateway: Option<Ipv4Addr>) -> Vec<u8> {
    let header = route_header(family, if gateway.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK });
    let route = PushRouteAttrs::new(header.as_slice().to_vec()).push_oif(index);
    match gateway {
        Some(gateway) => route.push_gateway(gateway.into()).end_nested(),
        None => route.end_nested(),
    }
}
