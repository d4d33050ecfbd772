//! Tables of image names and labels: CSV, text with spaces or tabs, or JSON lines.

mod finder;
mod label_columns;
mod shape;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_core::config::text;

use super::collection::Collection;
use crate::files::has_image_extension;
use crate::roles::{Role, has_table_name};
use finder::FoundImage;
pub use finder::{Base, Finder};
use label_columns::LabelColumns;
use shape::Shape;

const MAX_BYTES: u64 = 256 << 20;
/// How much of a file is read to see whether it is a table of images.
const PROBED_BYTES: u64 = 64 << 10;

/// A file whose first rows name images that are there.
pub struct LabelTable {
    pub path: PathBuf,
    /// What its name or its folder says.
    pub role: Option<Role>,
    /// Whether a column's title calls it the labels.
    pub has_titled_labels: bool,
    pub has_header: bool,
    pub has_split_column: bool,
    /// The part that its first image is in.
    first_role: Option<Role>,
}

/// Whether a file has names with an image's extension near its top, even if no such image is there.
pub fn is_list_of_images(path: &Path) -> bool {
    let start = if has_table_name(path) { read_start(path, PROBED_BYTES).unwrap_or_default() } else { Vec::new() };
    text::decode(&start).split(['\n', '\t', ' ', ',', ';', '"']).any(|cell| has_image_extension(Path::new(cell)))
}

fn read_start(path: &Path, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(len).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl LabelTable {
    pub fn probe(path: &Path, role: Option<Role>, finder: &mut Finder) -> Option<Self> {
        let mut start = read_start(path, PROBED_BYTES).ok()?;
        if start.len() as u64 == PROBED_BYTES {
            // Half a character would make it look like another encoding.
            start.truncate(memchr::memrchr2(b'\n', b'\r', &start)?);
        }
        let folder = path.parent().unwrap_or(path);
        let shape = Shape::find(&text::decode(&start), |cell| finder.find(cell, role, folder).is_some())?;
        if !shape.may_have_labels() {
            return None;
        }
        let first_image = finder.find(shape.sample.cell(shape.name_column), role, folder);
        Some(Self {
            path: path.to_owned(),
            role,
            has_titled_labels: shape.titled_label_column().is_some(),
            has_header: shape.has_header(),
            has_split_column: shape.split_column().is_some(),
            first_role: role.or(first_image.and_then(|image| image.role)),
        })
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The rows of each part. Those whose part nothing names are under `None`.
    pub fn read(&self, finder: &mut Finder) -> BTreeMap<Option<Role>, Result<Collection>> {
        match self.read_rows(finder) {
            Ok(parts) => parts.into_iter().map(|(role, collection)| (role, collection.checked())).collect(),
            Err(error) => [(self.first_role, Err(anyhow!("cannot use {}: {error:#}", self.path.display())))].into(),
        }
    }

    fn read_rows(&self, finder: &mut Finder) -> Result<BTreeMap<Option<Role>, Collection>> {
        ensure!(self.path.metadata()?.len() <= MAX_BYTES, "it is over the limit of 256 MiB for a table of labels");
        let text = text::decode_file(&read_start(&self.path, MAX_BYTES)?, self.path.display());
        let shape = Shape::find(&text, |cell| finder.find(cell, self.role, self.folder()).is_some());
        let shape = shape.context("it has mixed encodings; save it as UTF-8")?;
        let labels = LabelColumns::of(&shape, &text)?;
        let parts = self.divide(&shape, &text, &labels, finder, |image| image.role)?;
        // A folder called `train` or `test` that has one label, beside images of no part, is that of a class.
        let has_class_for_part = parts.iter().any(|(role, part)| role.is_some() && part.labels.len() == 1);
        if has_class_for_part && parts.contains_key(&None) {
            return self.divide(&shape, &text, &labels, finder, |_| None);
        }
        Ok(parts)
    }

    /// `role_of` is asked where neither the row nor the table's name gives the part.
    fn divide(
        &self,
        shape: &Shape,
        text: &str,
        labels: &LabelColumns,
        finder: &mut Finder,
        role_of: fn(&FoundImage) -> Option<Role>,
    ) -> Result<BTreeMap<Option<Role>, Collection>> {
        let split_column = shape.split_column();
        let mut parts = BTreeMap::new();
        for row in shape.rows(text) {
            let row = row?;
            let role = split_column.map(|column| shape.role(&row, column)).transpose()?.or(self.role);
            let name = row.cell(shape.name_column);
            let mut image = finder.find(name, role, self.folder());
            if image.is_none() && role != self.role && self.role.is_some() {
                // As in a `train.csv` that sets some of the images in `train/` apart.
                image = finder.find(name, self.role, self.folder());
            }
            let Some(image) = image else {
                bail!(
                    "line {} names the image `{name}`, which is not there; add the image, or remove the line",
                    row.line
                );
            };
            let part = parts.entry(role.or(role_of(&image))).or_insert_with(|| Collection::new(&self.path));
            let location = part.in_folder(&image.base);
            part.add(&image.name, &labels.label(&row), location)?;
        }
        for part in parts.values_mut() {
            part.declared_names = labels.classes();
            part.remove_repeats()?;
        }
        Ok(parts)
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    /// Each row of a table beside the images `1.png`, `2.png` and `é 3.JPG`.
    fn rows(table: &[u8]) -> Result<Option<String>> {
        let folder = tempfile::tempdir()?;
        for name in ["1.png", "2.png", "é 3.JPG"] {
            std::fs::write(folder.path().join(name), "")?;
        }
        let path = folder.path().join("labels.csv");
        std::fs::write(&path, table)?;
        let mut finder = Finder::new(vec![Base { folder: folder.path().to_owned(), role: None }]);
        let Some(table) = LabelTable::probe(&path, None, &mut finder) else { return Ok(None) };
        let mut rows = Vec::new();
        for (role, part) in table.read(&mut finder) {
            let role = role.map_or(String::new(), |role| format!("{role:?} "));
            for (file, label) in part?.files() {
                rows.push(format!("{role}{} {label}", file.file_name().unwrap().display()));
            }
        }
        Ok(Some(rows.join(", ")))
    }

    #[test]
    fn tables_are_read_as_people_save_them() {
        for table in [
            "id,label\n1,2\n2,1\n",
            "label,id\n2,1\n1,2\n",
            ",id,target\n2,1,2.0\n1,2,1.0\n",
            "1.png 2\n2.png 1",
            "image_id,scab,healthy,rust\n1,0,0,1\n2,0.0,1.0,0.0\n",
            "filename, a, b, c\n1.png, False, False, True\n2.png, False, True, False\n",
            "1.png 0 0 1\n2.png 0 1 0\n",
            "2 1.png\n1 2.png\n",
            "0,1.png,2\n1,2.png,1\n",
            "1.png\t2\t0\t32\t44\t62\n2.png\t1\t5\t5\t9\t9\n",
            "\u{feff}My labels, 2026\r\n\r\nFile Name;Width;Class\r\n.\\1.PNG;5;2\r\n;;\r\n# more\r\n\"2.jpg\";5;1\r\n",
            "The labels of my images\n1.png 2\n2.png 1\n1.png 2\n",
            "Photo,Kind\n1.png,2\nPhoto,Kind\n2.png,1\n",
            "ImageId,PredictionString\n1,2 10 10 20 20 2 5 5 9 9\n2,1 0 0 4 4 \n",
            "{\"file_name\": \"1.png\", \"label\": 2}\n\n{\"label\": 1, \"file_name\": \"2.png\"}\n",
            "file,caption,label\n1.png,\"two\nlines\",2\n2.png,one,1\n",
        ] {
            assert_eq!(rows(table.as_bytes()).unwrap().as_deref(), Some("1.png 2, 2.png 1"), "{table:?}");
        }
        let split = rows("path,label,is_valid\n1.png,a,False\ne\u{301} 3,b c,True\n".as_bytes());
        assert_eq!(split.unwrap().unwrap(), "Training 1.png a, Validation é 3.JPG b c");
    }

    #[test]
    fn other_tables_are_passed_over() {
        for table in ["epoch,loss\n1,0.5\n", "1 cat\n2 dog\n", "1.png\n2.png\n", "file_name,text\n1.png,a cat\n", ""] {
            assert_eq!(rows(table.as_bytes()).unwrap(), None, "{table:?}");
        }
    }

    #[test]
    fn a_faulty_table_is_refused_with_the_cause() {
        for (table, cause) in [
            ("id,label\n7,a\n1,b\n", "line 2 names the image `7`"),
            ("7.png,a\n1.png,b\n", "line 1 names the image `7.png`"),
            ("1.png,a\n2.png,\n", "no label for 2.png"),
            ("1.png,a\n2.png,NA\n", "no label for 2.png"),
            ("1.png,0\n2.png,-1\n", "no label for 2.png"),
            ("1.png,-1\n2.png,-1\n", "have no labels"),
            ("1.png,a\n1.png,b\n", "two labels"),
            ("1.png golden retriever\n", "more than a name and a label"),
            ("id,label\n1,a\n2,b,c\n", "line 3 has 3 cells"),
            ("id,plant,site\n1,oak,north\n", "put each image's class in one called `label`"),
            ("id,age,healthy,rust\n1,1,0,1\n2,40,1,0\n", "keep only those"),
            ("id,label,rust,scab\n1,0,1,0\n2,1,0,0\n", "Name it after its class"),
            ("id,label,split\n1,a,train\n2,b,spare\n", "line 3 has `spare`"),
            ("id,label,notes\n1,a,\"5 inches\n2,b,\n", "opens a quotation"),
        ] {
            let message = format!("{:#}", rows(table.as_bytes()).unwrap_err());
            assert!(message.contains(cause) && message.contains("labels.csv"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_damaged_table_never_lists_an_image_twice(bytes in damaged("id,label\n1,ant\n2,bee\n".into())) {
            let rows = rows(&bytes).unwrap_or_default().unwrap_or_default();
            prop_assert!(rows.matches("1.png ").count() <= 1 && rows.matches("2.png ").count() <= 1);
        }
    }
}
