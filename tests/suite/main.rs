//! The integration suite. It runs on the GPU with the `gpu` feature, and else on the emulator.

mod cache;
mod cards;
mod case_files;
mod decode;
mod delta;
mod engine;
mod fp8;
mod instructions;
mod layers;
mod prefill;
mod readme;
mod streams;
mod support;
mod views;
