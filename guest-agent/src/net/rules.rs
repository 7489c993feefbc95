//! The nftables rules that hand the guest's traffic to the agent. In nft's own words, the rules before routing are:
//!
//! ```text
//! priority -150: ip daddr RESOLVER th dport 53 accept
//!                ct status ! dnat tcp flags syn / syn,ack queue to SYN_QUEUE
//!                meta l4proto udp queue to UDP_QUEUE
//! priority -100: meta mark APPROVED meta l4proto tcp redirect to :CAPTURE_PORT
//! priority    0: ip daddr RESOLVER th dport 53 accept
//!                ct direction reply meta l4proto tcp accept
//!                ct status ! dnat meta l4proto tcp reject with tcp reset
//!                ct status ! dnat reject
//! ```
//!
//! In a pod, the guest's own namespace has these for its output:
//!
//! ```text
//! priority -150: meta mark ARRIVED accept
//!                oif lo ct status ! dnat tcp flags syn / syn,ack queue to SYN_QUEUE
//! priority -100: meta mark APPROVED meta l4proto tcp redirect to :CAPTURE_PORT
//! ```

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use netlink_bindings::nftables::{Nfgenmsg, PushChainAttrs, PushExprListAttrs, PushRuleAttrs, PushTableAttrs};
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{finalize_nested_header, push_nested_header};

use super::interface::{FAR_IPV4, LOOPBACK, RESOLVER};
use super::netlink::{CREATE, Requests, push_attribute};

/// The mark of a SYN whose connection the keeper has made.
pub const APPROVED: u32 = 0xbe27;
/// The mark of a connection that has come from the pod, and must not go back there.
pub const ARRIVED: u32 = 0xbe28;
pub const CAPTURE_PORT: u16 = 15;
/// Two, so that a flood of datagrams holds up no connection.
pub const SYN_QUEUE: u16 = 0;
pub const UDP_QUEUE: u16 = 1;
const TABLE: &CStr = c"berth";
/// Every expression works on this one.
const REGISTER: u32 = libc::NFT_REG_1 as u32;

// From `linux/netfilter/nf_tables.h` and `nf_conntrack_common.h`.
const NFT_TABLE_F_OWNER: u32 = 2;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_QUEUE_NUM: u16 = 1;
const NFTA_REDIR_REG_PROTO_MIN: u16 = 1;
const IPS_DST_NAT: u32 = 32;
const IP_CT_DIR_REPLY: u8 = 1;

const IPV4_DESTINATION_OFFSET: u32 = 16;
const DESTINATION_PORT_OFFSET: u32 = 2;
const TCP_FLAGS_OFFSET: u32 = 13;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// A chain's name, type and priority.
type Chain = (&'static CStr, &'static CStr, i32);
const HOLD: Chain = (c"hold", c"filter", -150);
const REDIRECT: Chain = (c"redirect", c"nat", -100);
const REFUSE: Chain = (c"refuse", c"filter", 0);

pub fn install_at_far_end(socket: &impl AsRawFd) -> io::Result<()> {
    let rules = vec![
        Rule::in_chain(HOLD).for_resolver().accept(),
        Rule::in_chain(HOLD).not_redirected().tcp().first_syn().queue(SYN_QUEUE),
        Rule::in_chain(HOLD).udp().queue(UDP_QUEUE),
        Rule::in_chain(REDIRECT).marked(APPROVED).tcp().redirect(CAPTURE_PORT),
        Rule::in_chain(REFUSE).for_resolver().accept(),
        Rule::in_chain(REFUSE).replying().tcp().accept(),
        Rule::in_chain(REFUSE).not_redirected().tcp().reject(libc::NFT_REJECT_TCP_RST),
        Rule::in_chain(REFUSE).not_redirected().reject(libc::NFT_REJECT_ICMPX_UNREACH),
    ];
    install(socket, libc::NF_INET_PRE_ROUTING, &[HOLD, REDIRECT, REFUSE], rules)
}

pub fn install_for_loopback(socket: &impl AsRawFd) -> io::Result<()> {
    let rules = vec![
        Rule::in_chain(HOLD).marked(ARRIVED).accept(),
        Rule::in_chain(HOLD).on_loopback().not_redirected().tcp().first_syn().queue(SYN_QUEUE),
        Rule::in_chain(REDIRECT).marked(APPROVED).tcp().redirect(CAPTURE_PORT),
    ];
    install(socket, libc::NF_INET_LOCAL_OUT, &[HOLD, REDIRECT], rules)
}

/// The table is owned by `socket`, so that no other can change it.
fn install(socket: &impl AsRawFd, hook: i32, chains: &[Chain], rules: Vec<Rule>) -> io::Result<()> {
    let table = PushTableAttrs::new(header()).push_name(TABLE).push_flags(NFT_TABLE_F_OWNER).end_nested();
    let mut requests = Requests::default();
    requests.push(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &batch_edge());
    requests.push(message(libc::NFT_MSG_NEWTABLE), CREATE, &table);
    for each in chains {
        requests.push(message(libc::NFT_MSG_NEWCHAIN), CREATE, &chain(hook, *each));
    }
    for rule in rules {
        requests.push(message(libc::NFT_MSG_NEWRULE), CREATE, &rule.finish());
    }
    requests.push(libc::NFNL_MSG_BATCH_END as u16, 0, &batch_edge());
    requests.run(socket)
}

fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

fn header() -> Vec<u8> {
    Nfgenmsg { nfgen_family: libc::NFPROTO_INET as u8, ..Nfgenmsg::new() }.as_slice().to_vec()
}

fn batch_edge() -> Vec<u8> {
    let mut header = Nfgenmsg::new();
    header.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
    header.as_slice().to_vec()
}

fn chain(hook: i32, (name, kind, priority): Chain) -> Vec<u8> {
    let chain = PushChainAttrs::new(header()).push_table(TABLE).push_name(name).push_type(kind);
    let hook = chain.nested_hook().push_num(hook as u32).push_priority(priority);
    hook.end_nested().end_nested()
}

/// A rule's expressions so far: conditions, and then what is done with a packet that meets them.
struct Rule(PushExprListAttrs<PushRuleAttrs<Vec<u8>>>);

impl Rule {
    fn in_chain((chain, ..): Chain) -> Self {
        Self(PushRuleAttrs::new(header()).push_table(TABLE).push_chain(chain).nested_expressions())
    }

    fn finish(self) -> Vec<u8> {
        self.0.end_nested().end_nested()
    }

    fn for_resolver(self) -> Self {
        self.meta(libc::NFT_META_NFPROTO)
            .equals(&[libc::NFPROTO_IPV4 as u8])
            .payload(libc::NFT_PAYLOAD_NETWORK_HEADER, IPV4_DESTINATION_OFFSET, 4)
            .equals(&FAR_IPV4.octets())
            .payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT_OFFSET, 2)
            .equals(&RESOLVER.port().to_be_bytes())
    }

    fn not_redirected(self) -> Self {
        self.tracking(libc::NFT_CT_STATUS).masked(&IPS_DST_NAT.to_ne_bytes()).equals(&[0; 4])
    }

    fn replying(self) -> Self {
        self.tracking(libc::NFT_CT_DIRECTION).equals(&[IP_CT_DIR_REPLY])
    }

    fn on_loopback(self) -> Self {
        self.meta(libc::NFT_META_OIF).equals(&LOOPBACK.to_ne_bytes())
    }

    fn tcp(self) -> Self {
        self.meta(libc::NFT_META_L4PROTO).equals(&[libc::IPPROTO_TCP as u8])
    }

    fn udp(self) -> Self {
        self.meta(libc::NFT_META_L4PROTO).equals(&[libc::IPPROTO_UDP as u8])
    }

    fn marked(self, mark: u32) -> Self {
        self.meta(libc::NFT_META_MARK).equals(&mark.to_ne_bytes())
    }

    fn first_syn(self) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, TCP_FLAGS_OFFSET, 1).masked(&[SYN | ACK]).equals(&[SYN])
    }

    fn accept(self) -> Self {
        let load = self.0.nested_elem().nested_data_immediate().push_dreg(libc::NFT_REG_VERDICT as u32);
        let verdict = load.nested_data().nested_verdict().push_code(libc::NF_ACCEPT as u32);
        Self(verdict.end_nested().end_nested().end_nested().end_nested())
    }

    fn queue(self, number: u16) -> Self {
        self.unbound_expression(c"queue", NFTA_QUEUE_NUM, &number.to_be_bytes())
    }

    fn redirect(self, port: u16) -> Self {
        let load = self.0.nested_elem().nested_data_immediate().push_dreg(REGISTER);
        let load = load.nested_data().push_value(&port.to_be_bytes()).end_nested();
        let rule = Self(load.end_nested().end_nested());
        rule.unbound_expression(c"redir", NFTA_REDIR_REG_PROTO_MIN, &REGISTER.to_be_bytes())
    }

    fn reject(self, how: i32) -> Self {
        let reject = self.0.nested_elem().nested_data_reject().push_type(how as u32);
        Self(reject.push_icmp_code(libc::NFT_REJECT_ICMPX_PORT_UNREACH as u8).end_nested().end_nested())
    }

    fn meta(self, key: i32) -> Self {
        let load = self.0.nested_elem().nested_data_meta().push_dreg(REGISTER).push_key(key as u32);
        Self(load.end_nested().end_nested())
    }

    fn tracking(self, key: i32) -> Self {
        let load = self.0.nested_elem().nested_data_ct().push_dreg(REGISTER).push_key(key as u32);
        Self(load.end_nested().end_nested())
    }

    fn payload(self, header: i32, offset: u32, len: u32) -> Self {
        let load = self.0.nested_elem().nested_data_payload().push_dreg(REGISTER);
        Self(load.push_base(header as u32).push_offset(offset).push_len(len).end_nested().end_nested())
    }

    fn masked(self, mask: &[u8]) -> Self {
        let and = self.0.nested_elem().nested_data_bitwise().push_sreg(REGISTER).push_dreg(REGISTER);
        let and = and.push_len(mask.len() as u32).nested_mask().push_value(mask).end_nested();
        let and = and.nested_xor().push_value(&vec![0; mask.len()]).end_nested();
        Self(and.end_nested().end_nested())
    }

    fn equals(self, value: &[u8]) -> Self {
        let compare = self.0.nested_elem().nested_data_cmp().push_sreg(REGISTER).push_op(libc::NFT_CMP_EQ as u32);
        Self(compare.nested_data().push_value(value).end_nested().end_nested().end_nested())
    }

    /// An expression that the bindings lack, with its one attribute.
    fn unbound_expression(self, name: &CStr, attribute: u16, value: &[u8]) -> Self {
        let mut expression = self.0.nested_elem().push_name(name);
        let bytes = expression.as_vec_mut();
        let data = push_nested_header(bytes, NFTA_EXPR_DATA);
        push_attribute(bytes, attribute, value);
        finalize_nested_header(bytes, data);
        Self(expression.end_nested())
    }
}
