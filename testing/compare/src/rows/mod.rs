//! Choosing among the rows.

mod row;
mod table;

pub use row::{Figure, Measure, Row, Target};
pub use table::ROWS;

pub fn named(name: &str) -> &'static Row {
    let row = ROWS.iter().find(|row| row.name == name);
    row.expect("rows name only rows")
}

/// The rows whose names contain any of the filters; all of them if there is no filter. A full name
/// selects only its row. Without `long`, a long row has to be named in full.
pub fn select(filters: &[String], long: bool) -> anyhow::Result<Vec<&'static Row>> {
    let filters: Vec<_> = filters
        .iter()
        .flat_map(|list| list.split(','))
        .map(|filter| filter.trim().to_lowercase())
        .filter(|filter| !filter.is_empty())
        .collect();
    for filter in &filters {
        anyhow::ensure!(
            ROWS.iter().any(|row| row.name.contains(filter)),
            "no row's name contains '{filter}'; --list shows them"
        );
    }
    let selects = |filter: &str, row: &Row| match ROWS.iter().any(|row| row.name == filter) {
        true => row.name == filter,
        false => row.name.contains(filter),
    };
    let wanted = |row: &&Row| filters.iter().any(|filter| selects(filter, row));
    let rows: Vec<_> = ROWS
        .iter()
        .filter(|row| filters.is_empty() || wanted(row))
        .filter(|row| long || !row.is_long() || filters.iter().any(|filter| filter == row.name))
        .collect();
    anyhow::ensure!(!rows.is_empty(), "only long rows match; add --long");
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(filters: &[&str]) -> Vec<&'static str> {
        let filters: Vec<_> = filters.iter().map(|filter| filter.to_string()).collect();
        select(&filters, false)
            .unwrap()
            .iter()
            .map(|row| row.name)
            .collect()
    }

    #[test]
    fn a_full_name_selects_one_row() {
        for row in ROWS {
            assert_eq!(names(&[row.name]), [row.name]);
        }
    }

    #[test]
    fn rows_under_real_nccl_are_skipped_where_the_stand_in_gpu_cannot_run() {
        for row in ROWS.iter().filter(|row| !row.ground.has_namespaces()) {
            assert_eq!(row.obstacle("x86_64"), None);
            let is_skipped = row.obstacle("aarch64").is_some();
            assert_eq!(is_skipped, row.name.starts_with("nccl-"), "{}", row.name);
        }
    }

    #[test]
    fn a_mean_follows_its_parts() {
        for (index, row) in ROWS.iter().enumerate() {
            if let Measure::MeanOf(parts) = row.measure {
                let is_earlier = |part: &&str| ROWS[..index].iter().any(|row| row.name == *part);
                assert!(parts.iter().all(is_earlier), "{}", row.name);
            }
        }
    }

    #[test]
    fn filters_add_up_and_one_that_matches_nothing_is_refused() {
        assert_eq!(select(&[], true).unwrap().len(), ROWS.len());
        assert_eq!(names(&["outage"]), ["outage-5s"]);
        assert!(select(&["share-hash".into()], false).is_err());
        assert_eq!(
            names(&[" TCP-4K,", "doorbells-6"]),
            ["doorbells-64", "tcp-4k"]
        );
        let error = select(&["tcp".into(), "udp".into()], false).unwrap_err();
        assert!(error.to_string().contains("'udp'"));
    }
}
