# jaxmma._cpu

install(CODE "")
