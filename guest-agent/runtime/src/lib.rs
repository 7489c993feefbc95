//! The I/O that berth's keeper and agent share: frames on sockets, the relays of streams and datagrams, the accept
//! loop, the task supervisor, and file trees as tar.

pub mod accept;
pub mod bulk;
pub mod copy;
pub mod fd;
pub mod interfaces;
pub mod layer;
pub mod link;
pub mod outbox;
pub mod pidfd;
pub mod relay;
pub mod splice;
pub mod supervisor;
pub mod udp;
