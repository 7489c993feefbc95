//! The objects of requests and answers. A field is added but never changed.

pub mod events;
pub mod objects;
pub mod options;
