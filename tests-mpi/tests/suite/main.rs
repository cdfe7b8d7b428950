//! Every case, in one binary to keep link time down.

mod cast;
mod clusters;
mod collectives;
mod conformance;
mod groups;
mod harness;
mod library;
mod tcp;
