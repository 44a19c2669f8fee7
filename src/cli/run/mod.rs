//! `snowshed run`: admitting a config, serving it and reloading it.

pub mod admission;
pub mod command;
pub mod reload;
