//! The integration suite. It runs on the GPU with the `cuda` feature, and else on the emulator.

mod cache;
mod case_files;
mod decode;
mod fp8;
mod instructions;
mod layers;
mod prefill;
mod readme;
mod streams;
mod support;
mod views;
