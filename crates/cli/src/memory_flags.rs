//! The flags that say where each rank keeps its messages.

use anyhow::{Result, ensure};
use braid::gpu::{GpuList, Placement, Runtime};

use crate::measure::GpuChoice;
use crate::text::split_list;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "GPU memory")]
pub struct MemoryFlags {
    /// Where messages live: host, cuda, hip or ze; two, such as cuda,host, for sender and receiver
    #[arg(long, value_name = "KIND[,KIND]", value_parser = parse_memory, default_value = "host")]
    memory: [Option<String>; 2],

    /// Which of the runtime's memory: device, pinned, shared or plain; one or two [default: device]
    #[arg(long, value_name = "PLACE[,PLACE]", value_parser = parse_placement)]
    placement: Option<[Placement; 2]>,

    /// The GPU of both ranks, or the sender's and the receiver's, such as 0,2 [default: 0]
    #[arg(long, value_name = "INDEX[,INDEX]", value_parser = parse_gpus)]
    gpu: Option<GpuList>,
}

/// One value for both sides, or one for each.
fn sides(text: &str) -> Result<[&str; 2], String> {
    match split_list(text).collect::<Vec<_>>()[..] {
        [both] => Ok([both; 2]),
        [sender, receiver] => Ok([sender, receiver]),
        _ => Err("give one value, or two for the sender and the receiver".into()),
    }
}

fn parse_memory(text: &str) -> Result<[Option<String>; 2], String> {
    let [sender, receiver] = sides(text)?.map(|kind| match kind.parse::<Runtime>() {
        Ok(_) => Ok(Some(kind.into())),
        Err(_) if kind.eq_ignore_ascii_case("host") => Ok(None),
        Err(error) => Err(format!("{error} or host")),
    });
    Ok([sender?, receiver?])
}

fn parse_placement(text: &str) -> Result<[Placement; 2], String> {
    let [sender, receiver] =
        sides(text)?.map(|place| place.parse().map_err(|error| format!("{error}")));
    Ok([sender?, receiver?])
}

fn parse_gpus(text: &str) -> Result<GpuList, String> {
    sides(text)?;
    text.parse().map_err(|error| format!("{error}"))
}

impl MemoryFlags {
    /// For the sender and the receiver; `None` is host memory.
    pub fn choices(&self) -> Result<[Option<GpuChoice>; 2]> {
        ensure!(
            self.memory != [None, None] || (self.placement.is_none() && self.gpu.is_none()),
            "--placement and --gpu need --memory cuda, hip or ze"
        );
        Ok([0, 1].map(|rank| {
            Some(GpuChoice {
                runtime: self.memory[rank].clone()?,
                placement: self
                    .placement
                    .map_or(Placement::Device, |both| both[rank])
                    .to_string(),
                index: self.gpu.as_ref().map_or(0, |list| list.for_rank(rank)),
            })
        }))
    }
}
