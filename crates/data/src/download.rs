//! `--dataset`: fetching a public data set once, into a cache.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dawnwatch_core::progress::OnDownload;
use dawnwatch_storage::http::client_config;
use md5::{Digest, Md5};

/// Several times the largest file fetched.
const MAX_BYTES: u64 = 1 << 30;
/// How long a server may stay silent.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PublicData {
    Cifar10,
    Cifar100,
    FashionMnist,
}

struct Download<'a> {
    /// Its name in the cache.
    folder: &'a str,
    /// The URL of the folder in which it is published.
    home: &'a str,
    files: &'a [RemoteFile<'a>],
}

struct RemoteFile<'a> {
    name: &'a str,
    /// It must have one of these.
    md5_sums: &'a [&'a str],
}

impl PublicData {
    fn download(self) -> Download<'static> {
        const TORONTO: &str = "https://www.cs.toronto.edu/~kriz";
        match self {
            Self::Cifar10 => Download {
                folder: "cifar10",
                home: TORONTO,
                files: &[RemoteFile {
                    name: "cifar-10-binary.tar.gz",
                    md5_sums: &["c32a1d4ab5d03f1284b67883e8d87530"],
                }],
            },
            Self::Cifar100 => Download {
                folder: "cifar100",
                home: TORONTO,
                files: &[RemoteFile {
                    name: "cifar-100-binary.tar.gz",
                    md5_sums: &["03b5dce01913d631647c71ecec9e9cb8"],
                }],
            },
            // The published sum, then that of Debian's recompressed copy, which a mirror may serve.
            Self::FashionMnist => Download {
                folder: "fashion-mnist",
                home: "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
                files: &[
                    RemoteFile {
                        name: "train-images-idx3-ubyte.gz",
                        md5_sums: &["8d4fb7e6c68d591d4c3dfef9ec88bf0d", "cf8536b0aa1a6ac5fa3f23001093305c"],
                    },
                    RemoteFile {
                        name: "train-labels-idx1-ubyte.gz",
                        md5_sums: &["25c81989df183df01b3e8a0aad5dffbe", "10bea18fdb374794d4bb42e356e600c9"],
                    },
                    RemoteFile {
                        name: "t10k-images-idx3-ubyte.gz",
                        md5_sums: &["bef4ecab320f06d8554ea6380940ec79", "f78720b4224f21cce2f2ccf2d7a94c9a"],
                    },
                    RemoteFile {
                        name: "t10k-labels-idx1-ubyte.gz",
                        md5_sums: &["bb300cfdad3c16e7a12a480ee83cd310", "0d30e22e447f3c33dab9ed536400ac01"],
                    },
                ],
            },
        }
    }

    /// The data set's folder, downloaded first if the cache lacks it.
    pub fn fetch(self, mirror: Option<&str>, progress: OnDownload) -> Result<PathBuf> {
        self.download().fetch(&dawnwatch_core::config::cache_folder()?.join("datasets"), mirror, progress)
    }
}

impl Download<'_> {
    /// The folder gets its name only when it is complete, so an interrupted download is never used.
    fn fetch(&self, cache: &Path, mirror: Option<&str>, progress: OnDownload) -> Result<PathBuf> {
        let folder = cache.join(self.folder);
        if folder.is_dir() {
            return Ok(folder);
        }
        let unwritable = || format!("cannot write to {}; set DAWNWATCH_CACHE to another folder", cache.display());
        fs::create_dir_all(cache).with_context(unwritable)?;
        let temporary = tempfile::Builder::new().prefix(".partial-").tempdir_in(cache).with_context(unwritable)?;
        let staging = temporary.path().join("whole");
        fs::create_dir(&staging).with_context(unwritable)?;
        for file in self.files {
            let url = format!("{}/{}", mirror.unwrap_or(self.home).trim_end_matches('/'), file.name);
            log::info!("downloading {url}");
            file.fetch(&url, &staging, progress).with_context(|| {
                format!("cannot download {url} (try again, use --dataset_mirror URL, or give --data_dir a copy)")
            })?;
        }
        let renamed = fs::rename(&staging, &folder);
        // If another process got there first, its copy is as good.
        if !folder.is_dir() {
            renamed.with_context(unwritable)?;
        }
        Ok(folder)
    }
}

impl RemoteFile<'_> {
    /// Downloads the file into `folder` and checks it. An archive is replaced by its content.
    fn fetch(&self, url: &str, folder: &Path, progress: OnDownload) -> Result<()> {
        let path = folder.join(self.name);
        let mut file = File::create_new(&path)?;
        let sum = self.receive(url, &mut file, progress)?;
        ensure!(self.md5_sums.contains(&sum.as_str()), "its MD5 checksum is {sum}, not {}", self.md5_sums[0]);
        if self.name.ends_with(".tar.gz") {
            file.rewind()?;
            tar::Archive::new(flate2::read::GzDecoder::new(file)).unpack(folder)?;
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Copies what `url` gives into `file`, and returns its MD5 sum.
    fn receive(&self, url: &str, file: &mut File, progress: OnDownload) -> Result<String> {
        let mut response = client_config(TIMEOUT).build().new_agent().get(url).call()?;
        let total = response.body().content_length();
        let mut body = response.body_mut().with_config().limit(MAX_BYTES).reader();
        let mut md5 = Md5::new();
        let mut buffer = vec![0; 1 << 16];
        let mut received = 0;
        loop {
            let len = body.read(&mut buffer)?;
            if len == 0 {
                break;
            }
            file.write_all(&buffer[..len])?;
            md5.update(&buffer[..len]);
            received += len as u64;
            progress(self.name, received, total);
        }
        file.sync_all()?;
        Ok(md5.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    use super::*;

    /// Answers one request on the loopback interface, and returns its address.
    fn serve_once(body: Vec<u8>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body).unwrap();
        });
        address
    }

    #[test]
    fn an_archive_is_checked_unpacked_and_fetched_once() {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        let mut header = tar::Header::new_gnu();
        header.set_size(3);
        header.set_mode(0o644);
        archive.append_data(&mut header, "inner/test.bin", &b"abc"[..]).unwrap();
        let bytes = archive.into_inner().unwrap().finish().unwrap();
        let sum: String = Md5::digest(&bytes).iter().map(|byte| format!("{byte:02x}")).collect();

        let cache = tempfile::tempdir().unwrap();
        let received = Cell::new(0);
        let fetch = |home: &str| {
            let download =
                Download { folder: "set", home, files: &[RemoteFile { name: "set.tar.gz", md5_sums: &[&sum] }] };
            download.fetch(cache.path(), None, &|_, bytes, _| received.set(bytes))
        };
        let error = fetch(&serve_once(b"something else".into())).unwrap_err();
        assert!(format!("{error:#}").contains("MD5"), "{error:#}");
        assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);

        let server = serve_once(bytes.clone());
        let folder = fetch(&server).unwrap();
        assert_eq!(fs::read(folder.join("inner/test.bin")).unwrap(), b"abc");
        assert_eq!(received.get(), bytes.len() as u64);
        assert_eq!(fetch(&server).unwrap(), folder);
    }
}
