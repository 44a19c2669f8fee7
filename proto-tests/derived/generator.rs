//! Makes random queries and writes over three small tables.
//!
//! Invariant: every query has one right answer, and every subquery in `FROM` has the columns that
//! the tables have.

use fastrand::Rng;

const TABLES: [&str; 3] = ["t1", "t2", "t3"];
const COLUMNS: [&str; 4] = ["id", "a", "b", "c"];
const VIEWS: usize = 4;
/// Columns hold the numbers below this.
pub const VALUES: u32 = 4;

pub struct Generator {
    random: Rng,
    parameters: usize,
    names: usize,
    /// The tables, views and `WITH` queries that can be read.
    relations: Vec<String>,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            parameters: 0,
            names: 0,
            relations: TABLES.map(String::from).into(),
        }
    }

    pub fn schema(&mut self) -> String {
        let mut sql = String::new();
        for table in TABLES {
            sql += &format!(
                "create table {table} (id int primary key, a int, b int, c int not null, s text, n numeric);"
            );
            // With its default identity, an update deletes so many keys that it hides what is missed.
            if table != "t3" {
                sql += &format!("alter table {table} replica identity full;");
            }
            sql.extend((0..VALUES).map(|id| self.insert(table, id) + ";"));
        }
        sql += "create function total(k int) returns int stable language sql as 'select sum(b)::int from t2 where a = k';";
        for n in 0..VIEWS {
            sql += &format!("create view v{n} as {};", self.query(1, &[]));
            self.relations.push(format!("v{n}"));
        }
        sql
    }

    /// It gives one text, and has this many integer parameters.
    pub fn route(&mut self, parameters: usize) -> String {
        self.parameters = parameters;
        let used: String = (1..=parameters).map(|n| format!("${n}::int, ")).collect();
        let (from, aliases) = self.from(2, &[]);
        let mut conditions =
            vec![if self.chance(60) { "true".into() } else { self.condition(2, &aliases) }];
        if self.chance(80) {
            conditions.push(format!("{} = $1::int", self.column(&aliases)));
        }
        if parameters > 1 {
            conditions.push(format!(
                "{} {} $2::int",
                self.column(&aliases),
                self.pick(&["=", "=", ">"])
            ));
        }
        let (value, condition) = (
            format!("concat({used}{}, {})", self.value(1, &aliases), self.column(&aliases)),
            conditions.join(" and "),
        );
        match self.chance(70) {
            true => format!(
                "select string_agg(v, ' ' order by v) from (select {value} v from {from} where {condition}) r"
            ),
            false => format!("select {value} from {from} where {condition} order by 1 limit 1"),
        }
    }

    /// One transaction.
    pub fn write(&mut self) -> String {
        let count = if self.chance(75) { 1 } else { self.random.usize(2..6) };
        (0..count).map(|_| self.statement() + ";").collect()
    }

    fn statement(&mut self) -> String {
        let (table, id) = (self.pick(&TABLES), self.random.u32(..=VALUES));
        let set = match self.random.u32(..12) {
            0..3 => return self.insert(table, id),
            3..5 => return format!("delete from {table} where id = {id}"),
            5 => format!(
                "id = (select min(k) from generate_series(0, 9) k where k not in (select id from {table}))"
            ),
            6 => format!("c = {}", self.number()),
            7 => format!("s = {}, n = {}", self.text(), self.fraction()),
            _ => format!("{} = {}", self.pick(&["a", "b"]), self.number_or_null()),
        };
        format!("update {table} set {set} where id = {id} and (select count(*) from {table}) < 9")
    }

    fn insert(&mut self, table: &str, id: u32) -> String {
        let values = [
            self.number_or_null(),
            self.number_or_null(),
            self.number(),
            self.text(),
            self.fraction(),
        ];
        format!("insert into {table} values ({id}, {}) on conflict do nothing", values.join(", "))
    }

    fn query(&mut self, depth: u32, outer: &[String]) -> String {
        match self.random.u32(..if depth > 0 { 12 } else { 1 }) {
            8 => {
                let operator =
                    self.pick(&["union", "union all", "union all", "except", "intersect"]);
                format!(
                    "({}) {operator} ({})",
                    self.query(depth - 1, outer),
                    self.query(depth - 1, outer)
                )
            }
            9 => {
                let (name, inside) = (self.name("w"), self.query(depth - 1, outer));
                self.relations.extend([name.clone(), name.clone(), name.clone()]);
                let body = self.select(depth - 1, outer);
                self.relations.truncate(self.relations.len() - 3);
                format!("with {name} as ({inside}) {body}")
            }
            10 if self.chance(40) => {
                let (name, start, table) =
                    (self.name("w"), self.select(0, outer), self.pick(&TABLES));
                let step = format!(
                    "select x.id, {name}.a, x.b, x.c from {table} x join {name} on x.{} = {name}.{}",
                    self.pick(&COLUMNS),
                    self.pick(&COLUMNS)
                );
                format!("with recursive {name} as (({start}) union {step}) select * from {name}")
            }
            _ => self.select(depth, outer),
        }
    }

    fn select(&mut self, depth: u32, outer: &[String]) -> String {
        let (from, own) = self.from(depth, outer);
        let all = [&own[..], outer].concat();
        let condition = match outer {
            [_, ..] if self.chance(70) => format!("{} = {}", self.column(&own), self.column(outer)),
            _ if self.chance(50) => self.condition(depth, &all),
            _ => "true".into(),
        };
        let [w, x, y, z] = [(); 4].map(|()| self.column(&own));
        let (mut head, mut tail) = (String::new(), String::new());
        let mut list = match self.random.u32(..14) {
            0 => {
                tail = format!("group by {w}, {x}{}", self.pick(&["", " having count(*) > 1"]));
                [w, x, "count(*)::int".into(), format!("max({y})")]
            }
            1 => {
                tail = format!("group by rollup ({w})");
                [w, "count(*)::int".into(), format!("min({x})"), self.value(depth, outer)]
            }
            2 => [
                format!("max({w})"),
                "count(*)::int".into(),
                self.value(depth, outer),
                format!("sum({})::int", self.value(0, &own)),
            ],
            3 => [format!("(rank() over (order by {w}))::int"), x, y, z],
            4 => [format!("(count(*) over (partition by {x}))::int"), x, y, z],
            5 => {
                (head, tail) = (format!("distinct on ({w})"), format!("order by {w}, 1, 2, 3, 4"));
                [w, x, y, z]
            }
            6 => {
                tail = format!(
                    "order by 1, 2, 3, 4 {}",
                    self.pick(&["limit 1", "limit 2", "offset 1", "fetch first 2 rows only"])
                );
                [w, x, y, z]
            }
            shape => {
                head = if shape == 7 { "distinct" } else { "" }.into();
                [w, x, self.value(depth, &all), z]
            }
        };
        self.random.shuffle(&mut list);
        let list: Vec<_> =
            list.iter().zip(COLUMNS).map(|(value, name)| format!("{value} as {name}")).collect();
        format!("select {head} {} from {from} where {condition} {tail}", list.join(", "))
    }

    /// With the aliases that it has.
    fn from(&mut self, depth: u32, outer: &[String]) -> (String, Vec<String>) {
        let mut aliases = vec![self.name("x")];
        let mut sql = format!("{} {}", self.factor(depth, outer), aliases[0]);
        for _ in 0..self.pick(&[0, 0, 1, 1, 2]).min(depth + 1) {
            let (join, alias) = (
                self.pick(&["join", "join", "left join", "left join", "right join", "full join"]),
                self.name("x"),
            );
            let factor = match join {
                "join" | "left join" if depth > 0 && self.chance(20) => {
                    format!("lateral ({})", self.query(depth - 1, &aliases))
                }
                _ => self.factor(depth, outer),
            };
            let mut on = format!(
                "on {} = {}",
                self.column(&aliases),
                self.column(std::slice::from_ref(&alias))
            );
            aliases.push(alias.clone());
            if aliases.len() == 2 && self.chance(15) {
                on = format!("using ({})", self.pick(&COLUMNS));
            } else if join != "full join" && self.chance(30) {
                on += &format!(
                    " {} {}",
                    self.pick(&["and", "and", "or"]),
                    self.condition(depth.min(1), &aliases)
                );
            }
            sql += &format!(" {join} {factor} {alias} {on}");
        }
        (sql, aliases)
    }

    fn factor(&mut self, depth: u32, outer: &[String]) -> String {
        match self.random.u32(..10) {
            0..3 if depth > 0 => format!("({})", self.query(depth - 1, outer)),
            3..5 => self.random.choice(&self.relations).unwrap().clone(),
            _ => self.pick(&TABLES).into(),
        }
    }

    fn condition(&mut self, depth: u32, aliases: &[String]) -> String {
        let (column, other) = (self.column(aliases), self.operand(aliases));
        let not = self.pick(&["", "not"]);
        match self.random.u32(..if depth > 0 { 16 } else { 8 }) {
            0..3 => format!("{column} = {other}"),
            3 => format!("{column} is {not} null"),
            4 => format!("{column} < {other}"),
            5 => format!("{other} {not} in ({column}, {})", self.column(aliases)),
            6 => format!("{column} is {not} distinct from {other}"),
            7 => format!("{} = {other}", self.value(0, aliases)),
            8..11 => {
                let [one, other] = [(); 2].map(|()| self.condition(depth - 1, aliases));
                format!(
                    "{} ({one} {} {other})",
                    self.pick(&["", "", "", "not"]),
                    self.pick(&["and", "or", "or"])
                )
            }
            11..13 => format!("{not} exists ({})", self.query(depth - 1, aliases)),
            13..15 => format!(
                "{column} {not} in (select {} from ({}) q)",
                self.pick(&COLUMNS),
                self.query(depth - 1, &[])
            ),
            _ => format!("{} = {other}", self.value(depth, aliases)),
        }
    }

    fn value(&mut self, depth: u32, aliases: &[String]) -> String {
        let column = self.column(aliases);
        match self.random.u32(..if depth > 0 { 10 } else { 6 }) {
            2 => format!("coalesce({column}, {})", self.operand(aliases)),
            3 => format!("{column} / 2"),
            4 if self.chance(20) => format!("total({column})"),
            6 => format!("({})::int", self.condition(depth, aliases)),
            7..9 => format!(
                "(select {} from ({}) q order by 1 limit 1)",
                self.pick(&COLUMNS),
                self.query(depth - 1, aliases)
            ),
            9 => format!("(select count(*)::int from ({}) q)", self.query(depth - 1, aliases)),
            _ => column,
        }
    }

    fn operand(&mut self, aliases: &[String]) -> String {
        match self.random.u32(..10) {
            0..5 if self.parameters > 0 => {
                format!("${}::int", self.random.usize(1..=self.parameters))
            }
            5 => self.number(),
            _ => self.column(aliases),
        }
    }

    fn column(&mut self, aliases: &[String]) -> String {
        self.random
            .choice(aliases)
            .map_or("1".into(), |alias| format!("{alias}.{}", self.pick(&COLUMNS)))
    }

    fn number(&mut self) -> String {
        self.random.u32(..VALUES).to_string()
    }

    fn number_or_null(&mut self) -> String {
        if self.chance(15) { "null".into() } else { self.number() }
    }

    fn text(&mut self) -> String {
        self.pick(&["'a'", "'A'", "'ab'", "'1'", "'01'"]).into()
    }

    fn fraction(&mut self) -> String {
        self.pick(&["1", "1.0", "1.4", "2", "2.2"]).into()
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.random.u32(..100) < percent
    }
}
