<dolfin><mesh_function type="uint" dim="1" size="16">
<entity index="0" value="0"/>
<entity index="1" value="5"/>
<entity index="2" value="0"/>
<entity index="3" value="0"/>
<entity index="4" value="0"/>
<entity index="5" value="0"/>
<entity index="6" value="0"/>
<entity index="7" value="0"/>
<entity index="8" value="5"/>
<entity index="9" value="0"/>
<entity index="10" value="0"/>
<entity index="11" value="0"/>
<entity index="12" value="0"/>
<entity index="13" value="0"/>
<entity index="14" value="0"/>
<entity index="15" value="0"/>
</mesh_function></dolfin>
