//! `AUTH`, `HELLO`, `SELECT` and the like, on connections that are shared.

pub mod local_only;
pub mod login;
pub mod login_checker;
