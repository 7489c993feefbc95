//! The types that programs can build or match whole, which therefore never change.
//!
//! Each is converted to or from its twin in the model, which may grow. When a twin gains a variant, the conversion
//! stops compiling, and must then give the nearest released one. A later setting goes in a builder.

pub mod channel;
pub mod engine;
pub mod name;
pub mod network;
pub mod options;
mod parse;
pub mod process;
pub mod refusal;
pub mod settings;
pub mod state;
