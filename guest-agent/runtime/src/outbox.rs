//! The sending half of the control link, on either side.

use berth_protocol::Message;
use tokio::sync::mpsc::Receiver;

use crate::link::{FrameWriter, LinkError};

/// Writes each message of `queue`, several at a time where they have piled up, until the link fails.
pub async fn write_all(mut writer: FrameWriter, mut queue: Receiver<Message>) -> LinkError {
    let mut batch = Vec::new();
    loop {
        if let Err(error) = writer.flush().await {
            return error.into();
        }
        if queue.recv_many(&mut batch, 64).await == 0 {
            return LinkError::Ended;
        }
        if let Err(error) = batch.drain(..).try_for_each(|message| writer.queue(message)) {
            return error.into();
        }
    }
}
