//! The routes. Each handler's comment and attribute are its entry in the OpenAPI document.

mod copies;
mod files;
mod images;
mod output;
mod processes;
mod records;
mod sandboxes;
mod table;
mod tunnels;
mod volumes;

pub use table::{document, router};
