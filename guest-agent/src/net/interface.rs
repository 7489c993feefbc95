//! The guest's interfaces. `eth0` is a dummy with addresses and default routes.

use std::fs;
use std::io;
use std::net::IpAddr;

use berth_protocol::{GUEST_IPV4, GUEST_IPV6};
use libc::{AF_INET, AF_INET6, IFF_UP, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE};
use netlink_bindings::rt_addr::{Ifaddrmsg, PushAddrAttrs};
use netlink_bindings::rt_link::{Ifinfomsg, PushLinkAttrs};
use netlink_bindings::rt_route::{PushRouteAttrs, Rtmsg};
use nix::sys::socket::SockProtocol;

use super::netlink::{self, CREATE, Requests};

const LOOPBACK: u32 = 1;
pub const ETH0: u32 = 2;

pub fn create() -> io::Result<()> {
    // Nobody would answer, and asking again would wake an idle guest.
    fs::write("/proc/sys/net/ipv6/conf/default/router_solicitations", "0")?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // The rules make the kernel track every connection, on loopback too, and a full table drops new ones.
    fs::write("/proc/sys/net/netfilter/nf_conntrack_max", "131072")?;
    fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_time_wait", "10")?;

    let mut requests = Requests::default();
    requests.push(RTM_NEWLINK, 0, &link_up(LOOPBACK));
    let eth0 = PushLinkAttrs::new(link_up(ETH0)).push_ifname(c"eth0").nested_linkinfo().push_kind(c"dummy");
    requests.push(RTM_NEWLINK, CREATE, &eth0.end_nested().end_nested());
    requests.push(RTM_NEWADDR, CREATE, &address(AF_INET, GUEST_IPV4.into(), 24));
    requests.push(RTM_NEWROUTE, CREATE, &default_route(AF_INET));
    requests.push(RTM_NEWADDR, CREATE, &address(AF_INET6, GUEST_IPV6.into(), 64));
    requests.push(RTM_NEWROUTE, CREATE, &default_route(AF_INET6));
    requests.run(&netlink::open(SockProtocol::NetlinkRoute)?)
}

fn link_up(index: u32) -> Vec<u8> {
    let up = IFF_UP as u32;
    Ifinfomsg { ifi_index: index as i32, ifi_flags: up, ifi_change: up, ..Ifinfomsg::new() }.as_slice().to_vec()
}

fn address(family: i32, address: IpAddr, prefix_len: u8) -> Vec<u8> {
    let header = Ifaddrmsg {
        ifa_family: family as u8,
        ifa_prefixlen: prefix_len,
        ifa_flags: libc::IFA_F_NODAD as u8,
        ifa_scope: libc::RT_SCOPE_UNIVERSE,
        ifa_index: ETH0,
    };
    PushAddrAttrs::new(header.as_slice().to_vec()).push_local(address).end_nested()
}

fn default_route(family: i32) -> Vec<u8> {
    let header = Rtmsg {
        rtm_family: family as u8,
        rtm_table: libc::RT_TABLE_MAIN,
        rtm_protocol: libc::RTPROT_BOOT,
        rtm_scope: libc::RT_SCOPE_LINK,
        rtm_type: libc::RTN_UNICAST,
        ..Rtmsg::new()
    };
    PushRouteAttrs::new(header.as_slice().to_vec()).push_oif(ETH0).end_nested()
}
