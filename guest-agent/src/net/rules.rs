//! The guest's interface, and the nftables rules that hand its traffic to the agent.
//!
//! `eth0` is a dummy with addresses and default routes. In nft's own words, the rules on output are:
//!
//! ```text
//! priority -150: oif eth0 ct status ! dnat tcp flags syn / syn,ack queue to 0
//! priority -100: meta mark APPROVED meta l4proto tcp redirect to :CAPTURE_PORT
//! priority    0: oif eth0 ct status ! dnat meta l4proto tcp reject with tcp reset
//!                oif eth0 ct status ! dnat reject
//! ```

use std::io;

use berth_protocol::{GUEST_IPV4, GUEST_IPV6};
use libc::{AF_INET, AF_INET6, IFF_UP, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE};
use nix::sys::socket::SockProtocol;

use super::netlink::{self, CREATE, attribute, message, nested, number, text};

/// The mark of a SYN whose connection the keeper has made.
pub const APPROVED: u32 = 0xbe27;
/// Unassigned, and too low for a program to pick by chance.
pub const CAPTURE_PORT: u16 = 15;
const LOOPBACK: u32 = 1;
const ETH0: u32 = 2;
const TABLE: &str = "berth";

pub fn make_interface() -> io::Result<()> {
    // Nobody would answer, and asking again would wake an idle guest.
    std::fs::write("/proc/sys/net/ipv6/conf/default/router_solicitations", "0")?;
    std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // The rules make the kernel track every connection, on loopback too, and a full table drops new ones.
    std::fs::write("/proc/sys/net/netfilter/nf_conntrack_max", "131072")?;
    std::fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_time_wait", "10")?;
    let up = |index: u32| [0, index, IFF_UP as u32, IFF_UP as u32].map(u32::to_ne_bytes).concat();
    let dummy = [text(libc::IFLA_IFNAME, "eth0"), nested(libc::IFLA_LINKINFO, &[text(libc::IFLA_INFO_KIND, "dummy")])];
    let mut messages =
        vec![message(RTM_NEWLINK, 0, &up(LOOPBACK), &[]), message(RTM_NEWLINK, CREATE, &up(ETH0), &dummy)];
    for (family, prefix, address) in
        [(AF_INET as u8, 24, &GUEST_IPV4.octets()[..]), (AF_INET6 as u8, 64, &GUEST_IPV6.octets())]
    {
        let header = [[family, prefix, libc::IFA_F_NODAD as u8, 0], ETH0.to_ne_bytes()].concat();
        messages.push(message(RTM_NEWADDR, CREATE, &header, &[attribute(libc::IFA_LOCAL, address)]));
        let route = [
            family,
            0,
            0,
            0,
            libc::RT_TABLE_MAIN,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_LINK,
            libc::RTN_UNICAST,
            0,
            0,
            0,
            0,
        ];
        messages.push(message(RTM_NEWROUTE, CREATE, &route, &[attribute(libc::RTA_OIF, ETH0.to_ne_bytes())]));
    }
    netlink::request(&netlink::open(SockProtocol::NetlinkRoute)?, &messages)
}

/// The attribute numbers are those of `linux/netfilter/nf_tables.h`. Every expression works on register 1.
pub fn install(socket: &impl std::os::fd::AsRawFd) -> io::Result<()> {
    let expression = |name, attributes: &[Vec<u8>]| nested(1, &[text(1, name), nested(2, attributes)]);
    let data = |kind, value: &[u8]| nested(kind, &[attribute(1, value)]);
    let equals = |value: &[u8]| expression("cmp", &[number(1, 1), number(2, libc::NFT_CMP_EQ as u32), data(3, value)]);
    let masked = |mask: &[u8]| {
        let len = number(3, mask.len() as u32);
        expression("bitwise", &[number(1, 1), number(2, 1), len, data(4, mask), data(5, &vec![0; mask.len()])])
    };
    let meta =
        |key: i32, value: &[u8]| [expression("meta", &[number(1, 1), number(2, key as u32)]), equals(value)].concat();
    let status = expression("ct", &[number(1, 1), number(2, libc::NFT_CT_STATUS as u32)]);
    let outbound =
        [meta(libc::NFT_META_OIF, &ETH0.to_ne_bytes()), status, masked(&32_u32.to_ne_bytes()), equals(&[0; 4])]
            .concat();
    let tcp = meta(libc::NFT_META_L4PROTO, &[libc::IPPROTO_TCP as u8]);
    let flags = expression(
        "payload",
        &[number(1, 1), number(2, libc::NFT_PAYLOAD_TRANSPORT_HEADER as u32), number(3, 13), number(4, 1)],
    );
    let queue = expression("queue", &[attribute(1, 0_u16.to_be_bytes())]);
    let port = expression("immediate", &[number(1, 1), data(2, &CAPTURE_PORT.to_be_bytes())]);
    let reject = |kind: i32| {
        expression("reject", &[number(1, kind as u32), attribute(2, [libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8])])
    };

    let nft = |kind: i32, attributes: &[Vec<u8>]| {
        let attributes = [&[text(1, TABLE)], attributes].concat();
        message(
            (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16,
            CREATE,
            &[libc::NFPROTO_INET as u8, 0, 0, 0],
            &attributes,
        )
    };
    let chain = |name, kind, priority: i32| {
        let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT as u32), number(2, priority as u32)]);
        nft(libc::NFT_MSG_NEWCHAIN, &[text(3, name), hook, text(7, kind)])
    };
    let rule = |chain, expressions: &[Vec<u8>]| nft(libc::NFT_MSG_NEWRULE, &[text(2, chain), nested(4, expressions)]);
    let batch = |edge: i32| message(edge as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8], &[]);
    let messages = [
        batch(libc::NFNL_MSG_BATCH_BEGIN),
        // Owned by `socket`, so that a program's `nft flush ruleset` leaves it alone.
        nft(libc::NFT_MSG_NEWTABLE, &[number(2, 2)]),
        chain("hold", "filter", -150),
        chain("redirect", "nat", -100),
        chain("refuse", "filter", 0),
        rule("hold", &[outbound.clone(), tcp.clone(), flags, masked(&[0x12]), equals(&[0x02]), queue]),
        rule(
            "redirect",
            &[
                meta(libc::NFT_META_MARK, &APPROVED.to_ne_bytes()),
                tcp.clone(),
                port,
                expression("redir", &[number(1, 1)]),
            ],
        ),
        rule("refuse", &[outbound.clone(), tcp, reject(libc::NFT_REJECT_TCP_RST)]),
        rule("refuse", &[outbound, reject(libc::NFT_REJECT_ICMPX_UNREACH)]),
        batch(libc::NFNL_MSG_BATCH_END),
    ];
    netlink::request(socket, &messages)
}
