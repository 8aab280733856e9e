//! The compiled GPU kernels of a [`crate::Plan`], and how to launch them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceCode {}
