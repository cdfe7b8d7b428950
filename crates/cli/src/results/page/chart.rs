//! A plot, drawn by `plotters` in layers.
//!
//! Its SVG has no classes or tooltips, and its colours are fixed. So each layer is drawn apart, for
//! the caller to put in a group that the style sheet colours for a light or a dark page.

use maud::{Markup, PreEscaped, html};
use plotters::chart::MeshStyle;
use plotters::coord::cartesian::Cartesian2d;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis::Axis;

/// `plotters` rounds to whole units, so a unit is a tenth of a pixel, here and in the style sheet.
pub const PIXEL: i32 = 10;
const WIDTH: i32 = 540 * PIXEL;
const TICK: i32 = 4 * PIXEL;
/// The style sheet sets the font. This one only spaces the labels.
const FONT: (&str, i32) = ("sans-serif", 14 * PIXEL);

type Point = (f64, f64);
type Context<'a> = ChartContext<'a, SVGBackend<'a>, Cartesian2d<&'a Axis, &'a Axis>>;
type Mesh<'a, 'b> = MeshStyle<'a, 'b, &'a Axis, &'a Axis, SVGBackend<'a>>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// The room around the plotting area, and the area's height.
#[derive(Clone, Copy)]
pub struct Layout {
    pub left: i32,
    pub right: i32,
    pub top: i32,
    pub bottom: i32,
    pub height: i32,
    pub x_labels: LabelAreaPosition,
}

impl Layout {
    const GRAPH: Self = Self {
        left: 62 * PIXEL,
        right: 22 * PIXEL,
        top: 22 * PIXEL,
        bottom: 42 * PIXEL,
        height: 226 * PIXEL,
        x_labels: LabelAreaPosition::Bottom,
    };

    pub fn width(&self) -> i32 {
        WIDTH - self.left - self.right
    }

    fn whole_height(&self) -> i32 {
        self.top + self.height + self.bottom
    }
}

pub struct Chart {
    pub x: Axis,
    pub y: Axis,
    pub layout: Layout,
}

impl Chart {
    pub fn new(x: Axis, y: Axis) -> Self {
        let layout = Layout::GRAPH;
        Self { x, y, layout }
    }

    /// The whole picture: the axes, and then `plot`.
    pub fn frame(&self, name: &str, plot: Markup) -> Markup {
        let x_axis = self.mesh(|mesh| {
            mesh.disable_mesh().disable_y_axis();
        });
        let y_axis = self.mesh(|mesh| {
            mesh.disable_x_mesh()
                .disable_x_axis()
                .axis_style(TRANSPARENT);
        });
        let titles = self.mesh(|mesh| {
            mesh.disable_mesh().disable_axes();
            mesh.x_desc(self.x.title).y_desc(self.y.title);
        });
        html! {
            svg viewBox={"0 0 " (WIDTH) " " (self.layout.whole_height())} role="img" aria-label=(name) {
                g.y-axis { (y_axis) } g.x-axis { (x_axis) } (titles) (plot)
            }
        }
    }

    pub fn line(&self, points: Vec<Point>) -> Markup {
        self.layer(|chart| chart.plotting_area().draw(&PathElement::new(points, BLACK)))
    }

    pub fn area(&self, outline: Vec<Point>) -> Markup {
        self.layer(|chart| chart.plotting_area().draw(&Polygon::new(outline, BLACK)))
    }

    pub fn marker(&self, at: Point, radius: i32) -> Markup {
        self.layer(|chart| {
            chart
                .plotting_area()
                .draw(&Circle::new(at, radius, BLACK.filled()))
        })
    }

    /// It stops `gap` short on the right and below.
    pub fn rectangle(&self, corners: [Point; 2], gap: u32) -> Markup {
        let mut rectangle = Rectangle::new(corners, BLACK.filled());
        rectangle.set_margin(0, gap, 0, gap);
        self.layer(|chart| chart.plotting_area().draw(&rectangle))
    }

    /// A line across the plotting area, which reaches `above` beyond its top.
    pub fn rule(&self, x: f64, above: i32) -> Markup {
        let line = PathElement::new([(0, -above), (0, self.layout.height)], BLACK);
        let rule = EmptyElement::at((x, f64::MAX)) + line;
        self.layer(|chart| chart.plotting_area().draw(&rule))
    }

    pub fn text(&self, text: String, at: Point, offset: (i32, i32), side: HPos) -> Markup {
        let style = TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
        self.layer(|chart| {
            let text = EmptyElement::at(at) + Text::new(text, offset, style);
            chart.plotting_area().draw(&text)
        })
    }

    fn mesh(&self, choose: impl FnOnce(&mut Mesh)) -> Markup {
        self.layer(|chart| {
            let mut mesh = chart.configure_mesh();
            mesh.label_style(FONT).set_all_tick_mark_size(TICK);
            choose(&mut mesh);
            mesh.draw()
        })
    }

    /// The elements that `draw` makes, without the document around them.
    fn layer(&self, draw: impl FnOnce(&mut Context) -> Drawn) -> Markup {
        let Layout {
            left,
            right,
            top,
            bottom,
            x_labels,
            ..
        } = self.layout;
        let mut document = String::new();
        {
            let size = (WIDTH as u32, self.layout.whole_height() as u32);
            let root = SVGBackend::with_string(&mut document, size).into_drawing_area();
            let mut builder = ChartBuilder::on(&root);
            builder.y_label_area_size(left).margin_right(right);
            match x_labels {
                LabelAreaPosition::Top => builder.top_x_label_area_size(top).margin_bottom(bottom),
                _ => builder.x_label_area_size(bottom).margin_top(top),
            };
            let chart = builder.build_cartesian_2d(&self.x, &self.y);
            let drawn = chart.and_then(|mut chart| draw(&mut chart));
            drawn.expect("drawing into a string cannot fail");
        }
        // `plotters` escapes text, and puts each tag on a line of its own.
        let elements = document.lines().skip(1).filter(|line| *line != "</svg>");
        PreEscaped(elements.collect())
    }
}
