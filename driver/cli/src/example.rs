//! The end of a command's help.

macro_rules! example {
    ($text:literal) => {
        concat!("Example:\n  berth ", $text)
    };
}

pub(crate) use example;
