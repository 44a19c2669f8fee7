//! One `[[route]]`.

pub mod advice;
pub mod dependency;
pub mod id;
pub mod kind;
pub mod params;
pub mod route;
pub mod source;
pub mod value_type;
