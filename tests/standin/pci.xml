<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
<object type="Machine" gp_index="40" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3">
 <object type="Package" gp_index="18" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
  <object type="NUMANode" gp_index="1" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
  <object type="PU" gp_index="2" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
  <object type="Bridge" gp_index="17" bridge_type="0-1">
   <object type="Bridge" gp_index="16" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
    <object type="Bridge" gp_index="15" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
     <object type="Bridge" gp_index="13" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
      <object type="Bridge" gp_index="7" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
       <object type="Bridge" gp_index="5" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="3" pci_busid="0000:18:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
       <object type="Bridge" gp_index="6" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="4" pci_busid="0000:28:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
      </object>
     </object>
     <object type="Bridge" gp_index="14" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
      <object type="Bridge" gp_index="12" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
       <object type="Bridge" gp_index="10" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="8" pci_busid="0000:38:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
       <object type="Bridge" gp_index="11" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="9" pci_busid="0000:48:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
      </object>
     </object>
    </object>
   </object>
  </object>
 </object>
 <object type="Package" gp_index="39" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
  <object type="NUMANode" gp_index="19" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
  <object type="PU" gp_index="20" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
  <object type="Bridge" gp_index="35" bridge_type="0-1">
   <object type="Bridge" gp_index="34" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
    <object type="Bridge" gp_index="33" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
     <object type="Bridge" gp_index="31" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
      <object type="Bridge" gp_index="25" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
       <object type="Bridge" gp_index="23" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="21" pci_busid="0000:58:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
       <object type="Bridge" gp_index="24" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="22" pci_busid="0000:68:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
      </object>
     </object>
     <object type="Bridge" gp_index="32" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
      <object type="Bridge" gp_index="30" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
       <object type="Bridge" gp_index="28" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="26" pci_busid="0000:78:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
       <object type="Bridge" gp_index="29" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
        <object type="PCIDev" gp_index="27" pci_busid="0000:88:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
       </object>
      </object>
     </object>
    </object>
   </object>
  </object>
  <object type="Bridge" gp_index="38" bridge_type="0-1">
   <object type="Bridge" gp_index="37" bridge_type="1-1" pci_type="0604 [0000:0000] [0000:0000] 00">
    <object type="PCIDev" gp_index="36" pci_busid="0000:98:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
   </object>
  </object>
 </object>
</object>
</topology>
