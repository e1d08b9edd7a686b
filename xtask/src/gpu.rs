//! What the tasks that use the `gpu` device share.

use anyhow::{Result, ensure};

/// An entry of a host's `devices`.
pub const DEVICE: &str = r#""gpu": (driver: Gpu())"#;

/// What the device's error says on a machine without a Vulkan driver.
pub const NO_ADAPTER: &str = "there is no adapter";

/// What to report in place of a result, given that error. It fails where the GPU is required.
pub fn leave_out(error: &str) -> Result<String> {
    ensure!(
        std::env::var_os("CORELOOM_REQUIRE_GPU").is_none(),
        "{error}"
    );
    Ok(format!("LEFT OUT, since {NO_ADAPTER}"))
}
