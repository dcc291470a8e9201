// Three buildings in a channel of 2 by 1. The wind comes from the left.
// Mesh it with: gmsh -2 buildings.geo
SetFactory("OpenCASCADE");
Rectangle(1) = {0, 0, 0, 2, 1};
Rectangle(2) = {0.75, 0.15, 0, 0.25, 0.25};
Rectangle(3) = {0.85, 0.62, 0, 0.2, 0.2};
Rectangle(4) = {1.35, 0.38, 0, 0.2, 0.3};
BooleanDifference(5) = {Surface{1}; Delete;}{Surface{2:4}; Delete;};
MeshSize{PointsOf{Surface{5};}} = 0.035;
Physical Surface("air", 1) = {5};
