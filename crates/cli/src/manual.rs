//! The manual page: one for all commands, made from their help.

use std::io::{self, Write};

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

pub fn write(mut command: Command, out: &mut impl Write) -> anyhow::Result<()> {
    command = command.disable_help_subcommand(true);
    command.build();
    let source = format!("braid {}", env!("CARGO_PKG_VERSION"));
    let whole = Man::new(command.clone()).title("BRAID").source(source);
    let mut page = Vec::new();
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    whole.render_description_section(&mut page)?;
    for part in command.get_subcommands().filter(|part| !part.is_hide_set()) {
        write_part(part, &mut page)?;
    }
    if let Some(text) = command.get_after_help() {
        let mut notes = Roff::new();
        notes.control("SH", ["NOTES"]);
        as_typed(&mut notes, &text.to_string()).to_writer(&mut page)?;
    }
    Ok(out.write_all(&page)?)
}

fn write_part(part: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    let heading = format!("BRAID {}", part.get_name().to_uppercase());
    let about = part.get_about().map(ToString::to_string);
    Roff::new()
        .control("SH", [&*heading])
        .text([roman(about.unwrap_or_default())])
        .to_writer(page)?;
    let (manual, mut sections) = (Man::new(part.clone()), Vec::new());
    manual.render_synopsis_section(&mut sections)?;
    manual.render_options_section(&mut sections)?;
    let subsections = String::from_utf8_lossy(&sections).replace("\n.SH ", "\n.SS ");
    page.extend(subsections.bytes());
    if let Some(text) = part.get_after_help().map(ToString::to_string) {
        let mut examples = Roff::new();
        examples.control("SS", ["EXAMPLES"]);
        as_typed(&mut examples, text.trim_start_matches("Examples:\n")).to_writer(page)?;
    }
    Ok(())
}

/// Indented lines are commands or tables, and keep their layout.
fn as_typed<'a>(roff: &'a mut Roff, text: &str) -> &'a Roff {
    for paragraph in text.split("\n\n") {
        roff.control("PP", []);
        if paragraph.lines().any(|line| line.starts_with(' ')) {
            roff.control("nf", []);
        }
        for line in paragraph.lines() {
            roff.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
        }
        roff.control("fi", []);
    }
    roff
}
