//! The expressions whose equality can tie a row to a key: columns, parameters, and a few casts.
//!
//! Invariant: a parameter is tied to a column only if every value of the column that Postgres finds
//! equal to it is spelt as the same key.

use crate::analysis::catalog::Type;
use crate::key::Kind;

/// One use of a table, or the result of a subquery. They are numbered as they are met.
pub type Row = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Variable {
    Parameter(usize),
    Column(Row, usize),
    /// Every column of the row.
    Whole(Row),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Form {
    Plain,
    AsText,
    Lowered,
}

/// One side of an equality.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Operand {
    pub variable: Variable,
    pub form: Form,
}

#[derive(Clone, Debug)]
pub struct Term {
    pub operand: Operand,
    pub compared_as: Type,
    pub is_never_null: bool,
    /// A parameter that has been cast or lowered so that different keys may become one value.
    pub is_loose: bool,
}

/// What `$1` or another stands for.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// For messages.
    pub name: String,
    pub compared_as: Type,
    pub ignores_case: bool,
}

/// How the SQL treats one parameter.
#[derive(Clone, Debug, Default)]
pub struct Comparisons {
    /// The kinds of the columns that it is to equal.
    pub columns: Vec<Kind>,
    /// What it is cast to, other than text. Lowering counts as a cast to `citext`.
    pub casts: Vec<Kind>,
    /// Whether it is to equal a column's own text, and whether it ties some column at all.
    pub is_compared_as_text: bool,
    pub is_tied: bool,
    /// The first condition in which it ties no column.
    pub loose: Option<String>,
}

impl Variable {
    pub fn row(self) -> Option<Row> {
        match self {
            Self::Column(row, _) | Self::Whole(row) => Some(row),
            Self::Parameter(_) => None,
        }
    }
}

impl Operand {
    pub fn plain(variable: Variable) -> Self {
        Self { variable, form: Form::Plain }
    }

    /// After `form` has been applied to it too.
    pub fn in_form(self, form: Form) -> Self {
        Self { form: self.form.max(form), ..self }
    }
}

impl Parameter {
    pub fn is_caseless(&self) -> bool {
        self.ignores_case || self.compared_as == Type::Key(Kind::Citext)
    }
}

const TEXT: Type = Type::Key(Kind::Text);

impl Term {
    pub fn new(variable: Variable, compared_as: Type, is_never_null: bool) -> Self {
        Self { operand: Operand::plain(variable), compared_as, is_never_null, is_loose: false }
    }

    pub fn parameter(&self) -> Option<usize> {
        if let Variable::Parameter(at) = self.operand.variable { Some(at) } else { None }
    }

    /// Of a column. Nothing if the cast can make different values equal, or equal ones different.
    pub fn cast_column(self, target: Type) -> Option<Self> {
        match &self.compared_as {
            Type::Key(Kind::Numeric) if target != self.compared_as => None,
            Type::CollatedText if target == TEXT => Some(self),
            own if own.is_like(&target) => Some(Self { compared_as: target, ..self }),
            Type::Key(Kind::Citext | Kind::Date) | Type::Other(_) => None,
            _ if target == TEXT => Some(self.into_text(Form::AsText)),
            _ => None,
        }
    }

    pub fn cast_parameter(self, target: Type, parameter: &Parameter) -> Self {
        let own = &parameter.compared_as;
        let is_faithful = match &target {
            Type::Key(Kind::Text) => return self.into_text(Form::AsText),
            Type::Key(Kind::Citext) => parameter.is_caseless(),
            // It may be any type, so only `beside` a column of that very enum can tell.
            Type::Enum(name) if self.is_loose || !own.is_text() => {
                return Self { compared_as: Type::Other(name.clone()), is_loose: true, ..self };
            }
            Type::Enum(_) => false,
            _ => *own == target || *own != Type::Key(Kind::Numeric) && own.is_like(&target),
        };
        Self {
            operand: Operand::plain(self.operand.variable),
            compared_as: target,
            is_loose: self.is_loose || !is_faithful,
            ..self
        }
    }

    /// `parameter` is there if it is one.
    pub fn lower(self, parameter: Option<&Parameter>) -> Option<Self> {
        match (parameter, &self.compared_as) {
            // A key that ignores case is in lower case already.
            (Some(parameter), _) => {
                let is_loose = self.is_loose || !parameter.is_caseless();
                Some(Self { is_loose, ..self.into_text(Form::AsText) })
            }
            (None, Type::Key(kind)) if kind.is_text() => Some(self.into_text(Form::Lowered)),
            (None, _) => None,
        }
    }

    /// Of a parameter: its side of an equality with `column`, if that ties the two.
    pub fn beside(&self, column: &Self, parameter: &Parameter) -> Option<Operand> {
        let (own, plain) = (&parameter.compared_as, Operand::plain(self.operand.variable));
        let is_cast_to_an_enum = self.is_loose && matches!(self.compared_as, Type::Enum(_));
        match &column.compared_as {
            theirs if is_cast_to_an_enum => (*theirs == self.compared_as).then_some(plain),
            _ if self.is_loose => None,
            _ if column.operand.form == Form::Lowered && !parameter.is_caseless() => None,
            theirs if theirs.is_text() => Some(plain.in_form(Form::AsText)),
            Type::Key(Kind::Citext) => parameter.is_caseless().then_some(plain),
            Type::Enum(_) => own.is_text().then_some(plain),
            theirs => theirs.is_like(own).then_some(plain),
        }
    }

    fn into_text(self, form: Form) -> Self {
        Self { operand: self.operand.in_form(form), compared_as: TEXT, ..self }
    }
}

/// The type that a cast names. One with a length or a precision is no type that a column has.
pub fn type_named(name: &str) -> Type {
    let name = name.rsplit('.').next().unwrap_or(name);
    let name = match name.strip_prefix('"') {
        Some(quoted) => quoted.trim_end_matches('"').to_owned(),
        None => name.to_ascii_lowercase(),
    };
    Type::Key(match &*name {
        "smallint" | "int2" => Kind::Int2,
        "int" | "integer" | "int4" => Kind::Int4,
        "bigint" | "int8" => Kind::Int8,
        "numeric" | "decimal" => Kind::Numeric,
        "text" | "varchar" | "character varying" => Kind::Text,
        "bpchar" => Kind::Char,
        "citext" => Kind::Citext,
        "uuid" => Kind::Uuid,
        "date" => Kind::Date,
        _ => return Type::Enum(name),
    })
}
