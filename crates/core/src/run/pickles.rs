//! Where the Python objects of a run are kept, such as a model whose class is in a script.
//!
//! Loading one runs its code. So they are in the user's own cache, and a run from elsewhere can only name one.

pub const FOLDER: &str = "pickles";
pub const OBJECT: &str = "object.pkl";
/// It holds the path of the Python that made the object.
pub const PYTHON: &str = "python";
