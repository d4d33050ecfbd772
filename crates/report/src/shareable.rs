//! What the page and the workbook say of a run. People pass them on and trainers upload them, so they hold no path,
//! and no name of an image or a source file.

use dawnwatch_core::config::Origin;
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_core::run::private::without_folders;

use super::run::Run;

fn without_place(statement: &Statement) -> Option<String> {
    let origin = match &statement.origin {
        Origin::Recorded(place) if !place.starts_with("--") => Origin::Recorded("the run".into()),
        origin => origin.clone(),
    };
    let may_name_files = matches!(statement.topic, Topic::Network | Topic::Data);
    (!may_name_files).then(|| Statement { origin, ..statement.clone() }.explained())
}

impl Run {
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
