//! `--save_predictions`.

use anyhow::Result;
use dawnwatch_metrics::Answers;

/// A spreadsheet would run some names as formulas; as a path, `./` changes nothing.
pub fn image_cell(name: &str) -> String {
    if name.trim_start().starts_with(['=', '+', '-', '@']) { format!("./{name}") } else { name.to_owned() }
}

/// The content of a predictions file. `names` has one for each answer.
pub fn table(answers: &Answers, names: &[String]) -> Result<Vec<u8>> {
    let mut writer = csv::WriterBuilder::new().delimiter(b'\t').from_writer(Vec::new());
    writer.write_record(["image", "label", "top5", "top5_logits"])?;
    for (row, name) in names.iter().enumerate() {
        let labels = Vec::from_iter(answers.labels(row).map(|label| label.to_string()));
        let (classes, logits): (Vec<_>, Vec<_>) =
            answers.top(row).iter().map(|(class, logit)| (class.to_string(), logit.to_string())).unzip();
        writer.write_record([image_cell(name), labels.join(","), classes.join(","), logits.join(",")])?;
    }
    Ok(writer.into_inner()?)
}

#[cfg(test)]
mod tests {
    use dawnwatch_metrics::Label;

    use super::*;

    #[test]
    fn names_stay_one_cell_of_text() {
        let table =
            table(&Answers::of_logits(&[Label::One(1)], 2, vec![0.5, 2.0], 0.5), &["=1+1/a\tb.png".into()]).unwrap();
        assert_eq!(String::from_utf8(table).unwrap().lines().nth(1), Some("\"./=1+1/a\tb.png\"\t1\t1,0\t2,0.5"));
    }
}
