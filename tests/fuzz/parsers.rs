//! The `cargo fuzz` entry point. `BERTH_FUZZ` names the target, so that one build serves them all.
#![no_main]

#[allow(dead_code, reason = "only the seeded test uses its valid input")]
mod files;
#[allow(dead_code, reason = "only the seeded test uses its valid input")]
mod secrets;
mod targets;

static TARGET: std::sync::LazyLock<targets::Target> = std::sync::LazyLock::new(|| {
    let wanted = std::env::var("BERTH_FUZZ").unwrap_or_default();
    targets::TARGETS.iter().find(|(name, _)| *name == wanted).expect("BERTH_FUZZ names a target in targets.rs").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
