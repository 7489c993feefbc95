//! Frames that are only passed on.

use std::os::unix::net::UnixStream;

use berth_protocol::Frame;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use tokio::io::AsyncWriteExt;

fn pair() -> (Fd, Link) {
    let (near, far) = UnixStream::pair().unwrap();
    (Fd::new(near).unwrap(), Link::new(Fd::new(far).unwrap()))
}

/// One that comes in small pieces fills its pipe early, and is then copied.
#[tokio::test]
async fn a_large_frame_arrives_exact_however_it_is_torn_and_one_that_is_cut_does_not_arrive() {
    let frame = Frame::Input((0..200_000).map(|number| (number % 251) as u8).collect());
    let (header, data) = frame.clone().encode().unwrap();
    let wire = [&header[..], &data].concat().repeat(3);
    for (piece, is_spliced) in [(100, false), (70_000, true), (wire.len(), true)] {
        let ((mut sender, mut inlet), (outlet, mut receiver)) = (pair(), pair());
        let mut outlet = Link::new(outlet);
        let send = async {
            for part in wire[..wire.len() - 1].chunks(piece) {
                sender.write_all(part).await.unwrap();
            }
            sender.shutdown().await.unwrap();
        };
        let pass = async {
            for _ in 0..2 {
                let passing = inlet.reader.next_passing().await.unwrap();
                assert_eq!(passing.tail.is_some(), is_spliced);
                outlet.writer.pass(passing).await.unwrap();
            }
            assert!(inlet.reader.next_passing().await.unwrap_err().to_string().contains("middle of a frame"));
        };
        let receive = async {
            for _ in 0..2 {
                assert!(receiver.next().await.unwrap() == frame);
            }
        };
        tokio::join!(send, pass, receive);
    }
}
