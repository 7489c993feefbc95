//! The gateway's messages and service, as `build.rs` generates them.

#![allow(clippy::large_enum_variant)]

tonic::include_proto!("openshell.compute.v1");
