// An invented aquifer, about 1.6 km by 1 km, that drains into a river along its southern edge. Lengths are in km.
// Mesh it with: gmsh -2 aquifer.geo
size = 0.03;

// The river, from west to east.
Point(1) = {0.00, 0.22, 0, size};
Point(2) = {0.28, 0.04, 0, size};
Point(3) = {0.60, 0.14, 0, size};
Point(4) = {0.92, 0.00, 0, size};
Point(5) = {1.24, 0.12, 0, size};
Point(6) = {1.52, 0.08, 0, size};
Spline(1) = {1:6};

// The water divide, from east to west.
Point(7) = {1.62, 0.42, 0, size};
Point(8) = {1.44, 0.80, 0, size};
Point(9) = {1.10, 0.84, 0, size};
Point(10) = {0.80, 1.02, 0, size};
Point(11) = {0.40, 0.96, 0, size};
Point(12) = {0.20, 0.68, 0, size};
Point(13) = {0.00, 0.52, 0, size};
Spline(2) = {6:13, 1};

// An outcrop of bedrock.
Point(14) = {0.98, 0.46, 0, size};
Point(15) = {1.08, 0.40, 0, size};
Point(16) = {1.19, 0.47, 0, size};
Point(17) = {1.12, 0.56, 0, size};
Point(18) = {1.02, 0.55, 0, size};
Spline(3) = {14:18, 14};

Curve Loop(1) = {1, 2};
Curve Loop(2) = {3};
Plane Surface(1) = {1, 2};

Physical Curve("river", 1) = {1};
Physical Curve("no_flow", 2) = {2, 3};
Physical Surface("aquifer", 3) = {1};
