//! The errors that containerd tells apart.

use containerd_shim::protos::ttrpc::{self, Code};

/// Any other error is unknown to containerd, which passes its text on.
#[derive(Debug)]
pub enum Failure {
    NotFound(String),
    Exists(String),
    WrongState(&'static str),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotFound(what) => write!(f, "there is no {what}"),
            Self::Exists(what) => write!(f, "{what} exists already"),
            Self::WrongState(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Failure {}

pub fn to_status(error: anyhow::Error) -> ttrpc::Error {
    let code = match error.downcast_ref() {
        Some(Failure::NotFound(_)) => Code::NOT_FOUND,
        Some(Failure::Exists(_)) => Code::ALREADY_EXISTS,
        Some(Failure::WrongState(_)) => Code::FAILED_PRECONDITION,
        None => Code::UNKNOWN,
    };
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("{error:#}")))
}
