//! Every link in the manual leads somewhere, and every page can be found from the README.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn topic_pages() -> Vec<PathBuf> {
    let entries = Path::new(ROOT).join("docs").read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let pages: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
        .collect();
    assert!(pages.len() >= 8, "the search has gone blind: {pages:?}");
    pages
}

/// The READMEs of `testing/` and of its crates.
fn testing_pages() -> Vec<PathBuf> {
    let testing = Path::new(ROOT).join("testing");
    let entries = testing.read_dir().unwrap();
    let folders = entries.map(|entry| entry.unwrap().path()).chain([testing]);
    let pages = folders.map(|folder| folder.join("README.md"));
    pages.filter(|page| page.exists()).collect()
}

/// The lines outside blocks of code.
fn prose(page: &Path) -> Vec<String> {
    let mut in_code = false;
    let is_prose = |line: &&str| {
        let is_fence = line.trim_start().starts_with("```");
        in_code ^= is_fence;
        !in_code && !is_fence
    };
    let text = fs::read_to_string(page).unwrap();
    text.lines().filter(is_prose).map(Into::into).collect()
}

/// The targets of a page's links and images, but for those on the web.
fn links(page: &Path) -> Vec<String> {
    let text = prose(page).join(" ");
    let outside_code: String = text.split('`').step_by(2).collect();
    let targets = outside_code.split("](").skip(1);
    targets
        .filter_map(|rest| rest.split(')').next())
        .filter(|target| !target.contains("://"))
        .map(Into::into)
        .collect()
}

/// The name that GitHub gives to a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim();
    let is_kept = |letter: char| letter.is_alphanumeric() || " -_".contains(letter);
    let kept = title.replace(|letter| !is_kept(letter), "");
    Some(kept.to_lowercase().replace(' ', "-"))
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, section) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => page.to_owned(),
        _ => page.with_file_name(file),
    };
    let is_section = |line: &String| anchor(line).as_deref() == Some(section);
    target.exists() && (section.is_empty() || prose(&target).iter().any(is_section))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut pages = topic_pages();
    let at_the_root = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"];
    pages.extend(at_the_root.map(|name| Path::new(ROOT).join(name)));
    pages.extend(testing_pages());
    let mut broken = Vec::new();
    for page in &pages {
        let name = page.strip_prefix(ROOT).unwrap().display();
        let dead = links(page).into_iter().filter(|link| !resolves(page, link));
        broken.extend(dead.map(|link| format!("{name}: {link}")));
    }
    assert_eq!(broken, [""; 0], "these links lead nowhere");
}

#[test]
fn the_readme_links_to_every_page() {
    let root = Path::new(ROOT);
    let links = links(&root.join("README.md"));
    let mut pages = topic_pages();
    pages.retain(|page| !links.iter().any(|link| root.join(link) == *page));
    assert!(pages.is_empty(), "add these to the README: {pages:?}");
}
