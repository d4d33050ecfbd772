//! What the page and the workbook say of a run. People pass them on and trainers upload them, so they hold no path,
//! and no name of an image or a source file.

use dawnwatch_core::config::Origin;
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_core::run::private::without_folders;

use super::run::Run;

/// The last `count` names of a path.
fn tail(path: &str, count: usize) -> String {
    let names = Vec::from_iter(path.split(['/', '\\']).filter(|name| !name.is_empty()));
    names[names.len().saturating_sub(count)..].join("/")
}

fn without_place(statement: &Statement) -> Option<String> {
    let origin = match &statement.origin {
        Origin::Recorded(place) if !place.starts_with("--") => Origin::Recorded("the run".into()),
        origin => origin.clone(),
    };
    let may_name_files = matches!(statement.topic, Topic::Network | Topic::Data);
    (!may_name_files).then(|| Statement { origin, ..statement.clone() }.explained())
}

impl Run {
    /// The name of its folder or file, with only as many above that as tell it from the rest of `all`.
    pub(super) fn name_among(&self, all: &[Run]) -> String {
        let whole = tail(&self.path, usize::MAX);
        let others = || all.iter().filter(|other| tail(&other.path, usize::MAX) != whole);
        let is_enough = |&count: &usize| others().all(|other| tail(&other.path, count) != tail(&self.path, count));
        tail(&self.path, (1..self.path.len()).find(is_enough).unwrap_or(usize::MAX))
    }

    /// Those of [`Self::notes`] that may be passed on.
    pub(super) fn shareable_notes(&self) -> Vec<(&'static str, String)> {
        let statements = self.basis().map_or(&[][..], |basis| &basis.statements);
        let shareable =
            |(title, note): (&'static str, String)| match statements.iter().find(|it| it.topic.name() == title) {
                Some(statement) => Some((title, without_place(statement)?)),
                // It may quote a command line.
                None if title == "method" => None,
                None => Some((title, without_folders(&note))),
            };
        self.notes().into_iter().filter_map(shareable).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_named_by_as_little_as_tells_it_from_the_others() {
        let paths = ["/home/me/a/version_0", "/home/me/b/version_0/", "s3://secret/first", "s3://secret/first", "x"];
        let runs = paths.map(|path| Run { path: path.into(), ..Run::default() });
        assert_eq!(
            runs.each_ref().map(|run| run.name_among(&runs)),
            ["a/version_0", "b/version_0", "first", "first", "x"]
        );
    }
}
